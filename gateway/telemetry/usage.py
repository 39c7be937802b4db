"""Gathers what each tenant uses, so that the metrics are written in bulk."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

Labels = tuple[str, ...]


class Usage:
    def __init__(self, counter: Callable[..., Any]) -> None:
        self.requests: defaultdict[Labels, float] = defaultdict(int)  # by tenant, model and code
        self._items: defaultdict[Labels, float] = defaultdict(int)
        self.seconds: defaultdict[Labels, float] = defaultdict(float)
        by = "tenant", "model"
        self._metrics = (
            (self.requests, counter("tenant_requests", "Each tenant's requests.", *by, "code")),
            (self._items, counter("tenant_items", "Batch items that were answered.", *by)),
            (self.seconds, counter("tenant_seconds", "The model's time that was used.", *by)),
        )

    def add_call(
        self, model: str, rows_by_tenant: Mapping[str, int], seconds: float, answered: bool
    ) -> None:
        each = seconds / max(sum(rows_by_tenant.values()), 1)
        for tenant, rows in rows_by_tenant.items():
            self.seconds[tenant, model] += each * rows
            self._items[tenant, model] += rows * answered

    def flush(self) -> None:
        for pending, metric in self._metrics:
            for labels, amount in pending.items():
                metric(*labels).inc(amount)
            pending.clear()
