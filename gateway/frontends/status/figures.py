"""Turns recent traffic into the rates, counts, percentiles and plots of /status. No I/O."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gateway.telemetry.recent import BOUNDS, GROWTH, LAST_SECONDS, STEP, Count, Series, Traffic
from gateway.tensors.tensor import Array

Figures = dict[str, Any]

MINUTE = 60 // STEP + 1  # steps, of which the last has only begun
_RATES = {
    "requests_per_second": Count.REQUESTS,
    "errors_per_second": Count.ERRORS,
    "refusals_per_second": Count.REFUSALS,
}
_TOTALS = {
    "requests": Count.REQUESTS,
    "errors": Count.ERRORS,
    "refusals": Count.REFUSALS,
    "invalid": Count.INVALID,
}
_LATENCIES = {"p50_ms": 0.5, "p99_ms": 0.99}
_BOUNDS_MS = 1000 * np.array(BOUNDS)

IDLE: Figures = dict.fromkeys([*_RATES, "rate_limited_per_second", *_TOTALS], 0)
IDLE |= dict.fromkeys(_LATENCIES)
NO_TRAFFIC: Figures = {**IDLE, "history": None}


class Grouped:
    """The traffic, summed over the series that have the same key. A key of None is left out."""

    def __init__(self, traffic: Traffic, key: Callable[[Series], Hashable]) -> None:
        groups: dict[Any, list[int]] = {}
        for row, series in enumerate(traffic.series):
            groups.setdefault(key(series), []).append(row)
        groups.pop(None, None)
        self._traffic, self._groups = traffic, groups
        self._steps = self._sum(traffic.steps).astype(np.float64)
        elapsed = LAST_SECONDS - 1 + traffic.now % 1
        self._rates = self._sum(traffic.seconds).sum(axis=1, dtype=np.float64) / elapsed

    def _sum(self, array: Array) -> Array:
        sums: Array = array[[rows[0] for rows in self._groups.values()]]
        for n, rows in enumerate(self._groups.values()):
            for row in rows[1:]:
                sums[n] += array[row]
        return sums

    def total(self, count: Count, steps: int = 0) -> dict[Any, float]:
        """Over the last `steps`, or over all."""
        totals = self._steps[:, -steps:, count].sum(axis=1)
        return dict(zip(self._groups, totals.tolist(), strict=True))

    def figures(self, history: bool = False) -> dict[Any, Figures]:
        """NaN, which orjson writes as null, stands for a latency with no requests."""
        totals = self._steps.sum(axis=1).astype(np.int64)
        minute = self._sum(self._traffic.latencies[:, -MINUTE:].sum(axis=1))
        columns = {name: self._rates[:, count].round(2) for name, count in _RATES.items()}
        columns["rate_limited_per_second"] = self._rates[:, Count.RATE_LIMITED].round(2)
        columns |= {name: totals[:, count] for name, count in _TOTALS.items()}
        columns |= _percentiles(minute)
        found = _by_row({name: column.tolist() for name, column in columns.items()})
        if history:
            for figures, plots in zip(found, _by_row(self._history()), strict=True):
                figures["history"] = plots
        return dict(zip(self._groups, found, strict=True))

    def _history(self) -> dict[str, Any]:
        rates = self._steps / STEP
        rates[:, -1] = self._rates  # the step that has only begun would be too low
        plots = {name: rates[:, :, count].round(2) for name, count in _RATES.items()}
        plots |= _percentiles(self._sum(self._traffic.latencies))
        return {name: np.ascontiguousarray(plot) for name, plot in plots.items()}


def _by_row(columns: dict[str, Any]) -> list[Figures]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _percentiles(buckets: Array) -> dict[str, Array]:
    """The last axis holds the buckets. Each result is the middle of its bucket."""
    used = np.flatnonzero(buckets.reshape(-1, len(BOUNDS)).any(axis=0))
    used = used if len(used) else np.zeros(1, np.intp)
    below = buckets[..., used].cumsum(axis=-1)
    middles = (_BOUNDS_MS[used] / GROWTH**0.5).round(2)
    counts = below[..., -1]
    return {
        name: np.where(counts, middles[(below >= share * below[..., -1:]).argmax(axis=-1)], np.nan)
        for name, share in _LATENCIES.items()
    }
