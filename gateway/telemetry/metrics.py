"""What one process has counted since its last report. The coordinator keeps the totals."""

import functools
from bisect import bisect_left
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from gateway.runtime.supervised import failure_counts
from gateway.telemetry.logs import stderr_writer
from gateway.telemetry.recent import ANY_TENANT, Count, Series, TrafficCounts

Labels = tuple[str, ...]
# By metric and labels. A counter has one number. A histogram has one for each bucket, and its sum.
Counts = dict[tuple[str, Labels], tuple[float, ...]]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metric:
    def __init__(self, name: str, text: str, *labels: str) -> None:
        self.name, self.text, self.labels = f"gateway_{name}", text, labels

    def take(self) -> Counts:
        raise NotImplementedError


class Counter(Metric):
    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(f"{name}_total", text, *labels)
        self._pending = defaultdict[Labels, float](float)

    def add(self, *labels: str, amount: float = 1) -> None:
        self._pending[labels] += amount

    def take(self) -> Counts:
        found: Counts = {(self.name, labels): (n,) for labels, n in self._pending.items()}
        self._pending.clear()
        return found


class Histogram(Metric):
    def __init__(self, name: str, text: str, *labels: str, bounds: tuple[float, ...] = _SECONDS):
        super().__init__(name, text, *labels)
        self.bounds = bounds
        self.pending = defaultdict[Labels, list[float]](list)

    def observe(self, value: float, *labels: str) -> None:
        self.pending[labels].append(value)

    def take(self) -> Counts:
        found: Counts = {}
        for labels, values in self.pending.items():
            tally = Tally(map(functools.partial(bisect_left, self.bounds), values))
            found[self.name, labels] = *(tally[n] for n in range(len(self.bounds) + 1)), sum(values)
        self.pending.clear()
        return found


class Gauge(Metric):
    """A worker sets it for each scrape, which shows the sum over the workers that are alive."""

    values: Mapping[Labels, float] = {}

    def set(self, value: float) -> None:
        self.values = {(): value}

    def set_all(self, values: Mapping[str, float]) -> None:
        self.values = {(label,): value for label, value in values.items()}

    def take(self) -> Counts:
        return {(self.name, labels): (value,) for labels, value in self.values.items()}


M = TypeVar("M", bound=Metric)


class Metrics:
    def __init__(self) -> None:
        self.recent = TrafficCounts()
        # Requests are gathered, and counted in bulk. Each list has those of a model and version.
        self.stages = defaultdict[tuple[str, str], list[dict[str, float]]](list)
        # Their durations, by tenant, alias, model, version and code.
        self.ended = defaultdict[tuple[str, str, str, str, str], list[float]](list)
        self.through_shm: set[str] = set()  # the models that have used it
        self._drops_counted = 0

        self.requests = Counter("requests", "Callers' inference requests.", "model", "code")
        text = "Callers' inference requests, for each version."
        self._versions = Counter("version_requests", text, "model", "version", "code")
        text = "From arrival to the reply."
        self._durations = Histogram("request_duration_seconds", text, "model")
        text = "From arrival to the reply, for each version."
        self._version_durations = Histogram("version_duration_seconds", text, "model", "version")
        text = "Time in a stage."
        self._stage_durations = Histogram("stage_duration_seconds", text, "model", "stage")
        text = "From arrival to a text generator's first response."
        self.first_token = Histogram("first_token_seconds", text, "model")
        text = "Requests in each successful call to a model that is merged."
        self.merged_calls = Histogram("merged_call_requests", text, "model", bounds=_SIZES)
        by = "tenant", "model"
        self.tenant_requests = Counter("tenant_requests", "Each tenant's requests.", *by, "code")
        self._tenant_items = Counter("tenant_items", "Batch items that were answered.", *by)
        self._tenant_seconds = Counter("tenant_seconds", "The model's time that was used.", *by)
        self.tenant_tokens = Counter("tenant_tokens", "Tokens.", *by, "kind")
        self.rollout_compared = Counter("rollout_compared", "Sampled shadows.", "name", "result")
        self.shed = Counter("shed", "Requests refused for overload.", "model", "reason")
        self.dropped_replies = Counter("dropped_replies", "Slow readers cut off.", "model")
        self.retries = Counter("retries", "Requests sent a second time.", "model", "reason")
        self.ejections = Counter("ejections", "Replicas taken out of use by a worker.", "model")
        self.model_loads = Counter("model_loads", "Loads on one replica.", "model", "result")
        self.model_unloads = Counter("model_unloads", "Unloads on one replica.", "model", "reason")
        self.shm_requests = Counter("shm_requests", "Calls that used shared memory.", "model")
        self.shm_fallbacks = Counter("shm_fallbacks", "Large calls sent inline.", "reason")
        self.captured = Counter("captured", "Requests in the sample to keep.", "model", "result")
        self.probes = Histogram("probe_duration_seconds", "Time that probes took.", "model")
        self.loop_lag = Histogram("event_loop_lag_seconds", "How late the event loop ran a timer.")
        self._loop_failures = Counter("loop_failures", "Failed steps of background loops.", "loop")
        text = "Log lines dropped because standard error was not read."
        self._log_drops = Counter("log_lines_dropped", text)
        self._log_drops.add(amount=0)

        self.inflight = Gauge("inflight_requests", "Requests inside Triton.", "model")
        self.queued = Gauge("queued_requests", "Requests waiting in the gateway.", "model")
        self.limit = Gauge("concurrency_limit", "Batch items allowed inside Triton.", "model")
        text = "Replicas that the offered work would keep fully busy."
        self.replicas_wanted = Gauge("replicas_wanted", text, "model")
        self.held_bytes = Gauge("queued_bytes", "Bytes claimed from limits.max_queued_bytes.")
        self.shm_reserved = Gauge("shm_reserved_bytes", "Size of the shared-memory regions.")
        self.shm_used = Gauge("shm_used_bytes", "Shared memory in live slots.")
        self.tasks = Gauge("event_loop_tasks", "Tasks on the event loops.")
        text = "1 while rate_limit_store does not answer."
        self.rate_store_down = Gauge("rate_limit_store_down", text)
        self.rate_store_down.set(0)
        self._counted = [*self.all(Counter), *self.all(Histogram)]

    def all(self, kind: type[M]) -> list[M]:
        return [each for each in vars(self).values() if isinstance(each, kind)]

    def add_call(
        self, model: str, rows_by_tenant: Mapping[str, int], seconds: float, answered: bool
    ) -> None:
        each = seconds / max(sum(rows_by_tenant.values()), 1)
        for tenant, rows in rows_by_tenant.items():
            self._tenant_seconds.add(tenant, model, amount=each * rows)
            self._tenant_items.add(tenant, model, amount=rows * answered)

    def take_counts(self) -> Counts:
        """Also brings `recent` up to date."""
        self._count_requests()
        for name in list(failure_counts):
            self._loop_failures.add(name, amount=failure_counts.pop(name))
        if dropped := stderr_writer.dropped - self._drops_counted:
            self._log_drops.add(amount=dropped)
            self._drops_counted += dropped
        found: Counts = {}
        for metric in self._counted:
            found |= metric.take()
        for (name, labels), (amount, *_) in found.items():
            if name == self._tenant_seconds.name:
                self.recent.add(Series(labels[0], "", "", ""), Count.MODEL_SECONDS, amount)
        return found

    def take_gauges(self) -> Counts:
        return {key: value for gauge in self.all(Gauge) for key, value in gauge.take().items()}

    def _count_requests(self) -> None:
        for (tenant, alias, model, version, code), durations in self.ended.items():
            self.recent.add_requests(Series(tenant, alias, model, version), code, durations)
            self.requests.add(model, code, amount=len(durations))
            self.tenant_requests.add(tenant, model, code, amount=len(durations))
            if version:
                self._versions.add(model, version, code, amount=len(durations))
        for (model, version), requests in self.stages.items():
            seconds = [sum(spent.values()) for spent in requests]
            self._durations.pending[model,] += seconds
            if version:
                self._version_durations.pending[model, version] += seconds
            for stage in set[str]().union(*requests):
                spent = [each[stage] for each in requests if stage in each]
                self._stage_durations.pending[model, stage] += spent
        for model in self.through_shm:
            self.recent.add(Series(ANY_TENANT, "", model, ""), Count.USED_SHM, 1)
        for gathered in (self.ended, self.stages, self.through_shm):
            gathered.clear()
