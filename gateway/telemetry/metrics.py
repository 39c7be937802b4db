"""Prometheus metrics, summed over all workers through files in the shared state folder."""

import functools
import itertools
import os
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from time import monotonic
from typing import Any

import prometheus_client as prometheus
import psutil
from prometheus_client import multiprocess, values

from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.health_gauges import HealthGauges
from gateway.telemetry.log_drops import LogDrops
from gateway.telemetry.recent import ANY_TENANT, Count, RecentTraffic, Series
from gateway.telemetry.reloads import ReloadMetrics
from gateway.telemetry.usage import Usage

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class LabelledMetric:
    """A labelled metric. Its children are cached, as `labels()` costs more than `inc()`."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._children: dict[tuple[str, ...], Any] = {}
        self._values: Mapping[str, float] = {}  # as `set_all` last wrote them

    def __call__(self, *labels: str) -> Any:
        child = self._children.get(labels)
        if child is None:
            child = self._children[labels] = self._metric.labels(*labels)
        return child

    def set_all(self, values: Mapping[str, float]) -> None:
        """For a gauge with one label. A label that is missing from `values` is set to 0."""
        before, self._values = self._values, values
        for label in before.keys() | values.keys():
            if (value := values.get(label, 0)) != before.get(label):
                self(label).set(value)


class Timings:
    """The latency histograms. They are written in bulk: single writes cost 7% of a request."""

    def __init__(self) -> None:
        self._whole = _histogram("request_duration", "From arrival to the reply.", "model")
        self._stages = _histogram("stage_duration", "Time in a stage.", "model", "stage")
        text = "From arrival to the reply, for each version."
        self._versions = _histogram("version_duration", text, "model", "version")
        # By model and version.
        self.pending: defaultdict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)

    def flush(self) -> None:
        for (model, number), requests in self.pending.items():
            seconds = [sum(spent.values()) for spent in requests]
            _observe(self._whole(model), seconds)
            if number:
                _observe(self._versions(model, number), seconds)
            for stage in set[str]().union(*requests):
                _observe(self._stages(model, stage), [s[stage] for s in requests if stage in s])
        self.pending.clear()


class CallSizes:
    """The histogram of requests in a call, also written in bulk."""

    def __init__(self) -> None:
        text = "Requests in each successful call to a model that is merged."
        self._sizes = _metric(
            prometheus.Histogram, "merged_call_requests", text, ("model",), buckets=_SIZES
        )
        self.pending: defaultdict[str, list[float]] = defaultdict(list)  # by model

    def flush(self) -> None:
        for model, sizes in self.pending.items():
            _observe(self._sizes(model), sizes, _SIZES)
        self.pending.clear()


def _observe(histogram: Any, found: list[float], bounds: tuple[float, ...] = _SECONDS) -> None:
    histogram._sum.inc(sum(found))  # prometheus-client has no public way to do this
    for bucket, count in Counter(map(functools.partial(bisect_left, bounds), found)).items():
        histogram._buckets[bucket].inc(count)


class Metrics:
    def __init__(self, state_dir: SharedStateDir) -> None:
        self._folder = state_dir.folder / "metrics"
        self._folder.mkdir(exist_ok=True)
        # prometheus-client chooses multiprocess mode on import, before the folder is known. So the
        # variable and the value class are both set here.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(self._folder)
        self._remove_dead_workers_gauges()
        values.ValueClass = _values_in_files(state_dir)
        self.health = HealthGauges()  # replaced as a whole, since scrapes read it in a thread
        self.log_drops = LogDrops(state_dir)
        self._reloads = ReloadMetrics(state_dir)

        self.requests = _counter("requests", "Callers' inference requests.", "model", "code")
        self.recent = RecentTraffic(state_dir, monotonic)
        # The durations of requests since the last flush, by tenant, alias, model, version and code.
        self.ended: defaultdict[tuple[str, str, str, str, str], list[float]] = defaultdict(list)
        self.through_shm: set[str] = set()  # the models that have used it since then
        self.timings = Timings()
        text = "Callers' inference requests, for each version."
        self._versions = _counter("version_requests", text, "model", "version", "code")
        self.merged_calls = CallSizes()
        self.usage = Usage(_counter)
        text = "1 while rate_limit_store does not answer."
        self.rate_store_down = _gauge("rate_limit_store_down", text, mode="livemax")
        self.tenant_tokens = _counter("tenant_tokens", "Tokens.", "tenant", "model", "kind")
        self.shed = _counter("shed", "Requests refused with 429.", "model", "reason")
        self.dropped_replies = _counter("dropped_replies", "Slow readers cut off.", "model")
        self.retries = _counter("retries", "Requests sent a second time.", "model", "reason")
        self.ejections = _counter("ejections", "Replicas taken out of use by a worker.", "model")
        self.model_loads = _counter("model_loads", "Loads on one replica.", "model", "result")
        self.model_unloads = _counter("model_unloads", "Unloads on one replica.", "model", "reason")
        self.inflight = _gauge("inflight_requests", "Requests inside Triton.", "model")
        self.queued = _gauge("queued_requests", "Requests waiting in the gateway.", "model")
        self.limit = _gauge("concurrency_limit", "Batch items allowed inside Triton.", "model")
        self.held_bytes = _gauge("queued_bytes", "Bytes claimed from limits.max_queued_bytes.")
        self.shm_reserved = _gauge("shm_reserved_bytes", "Size of the shared-memory regions.")
        self.shm_used = _gauge("shm_used_bytes", "Shared memory in live slots.")
        self.shm_requests = _counter("shm_requests", "Calls that used shared memory.", "model")
        self.shm_fallbacks = _counter("shm_fallbacks", "Large calls sent inline.", "reason")
        self.probes = _histogram("probe_duration", "Time that probes took.", "model")
        self.loop_lag = _histogram("event_loop_lag", "How late the event loop ran a timer.")
        self.tasks = _gauge("event_loop_tasks", "Tasks on the event loops.")
        self.workers = _gauge("workers", "Live worker processes.")
        self.workers.set(1)
        build = _gauge("build_info", "The gateway's version.", "version", mode="livemax")
        build(version("triton-gateway")).set(1)

    def collect(self) -> Iterable[prometheus.Metric]:
        """Runs in a thread, so it must read nothing that the event loop changes in place."""
        self._remove_dead_workers_gauges()
        reader = multiprocess.MultiProcessCollector(None, self._folder)  # type: ignore[no-untyped-call]
        collectors: list[Any] = [reader, self.health, self.log_drops, self._reloads]
        for collector in collectors:
            yield from collector.collect()

    def _remove_dead_workers_gauges(self) -> None:
        for pid in {int(path.stem.rsplit("_", 1)[1]) for path in self._folder.glob("gauge_*")}:
            if not psutil.pid_exists(pid):
                self._remove_gauges(pid)

    def _remove_gauges(self, pid: int) -> None:
        # prometheus-client's mark_process_dead fails when two workers are scraped at once.
        for path in self._folder.glob(f"gauge_*_{pid}.db"):
            path.unlink(missing_ok=True)

    def render(self) -> bytes:
        return prometheus.generate_latest(self)

    def flush(self) -> None:
        """Writes what is gathered in bulk."""
        self._share_out_ended()
        self.timings.flush()
        self.merged_calls.flush()
        self.usage.flush()

    def _share_out_ended(self) -> None:
        for (tenant, alias, model, version_run, code), durations in self.ended.items():
            self.recent.add_requests(Series(tenant, alias, model, version_run), code, durations)
            self.usage.requests[tenant, model, code] += len(durations)
            if version_run:
                self._versions(model, version_run, code).inc(len(durations))
        for (tenant, model), seconds in self.usage.seconds.items():
            self.recent.add(Series(tenant, "", model, ""), Count.MODEL_SECONDS, seconds)
        for model in self.through_shm:
            self.recent.add(Series(ANY_TENANT, "", model, ""), Count.USED_SHM, 1)
        self.ended.clear()
        self.through_shm.clear()
        self.recent.flush()

    def close(self) -> None:
        self.flush()
        self.recent.close()
        self._remove_gauges(os.getpid())


def _values_in_files(state_dir: SharedStateDir) -> Any:
    """Returns a value class that keeps gauges in files by pid, and counts in files by slot.

    A worker's gauges end with it. Its counters and histograms do not: its replacement takes the
    free slot and adds to the same files. New files for each worker would slow every later scrape.
    """
    pid = os.getpid()  # cached, to save a system call on each write
    slot = next(n for n in itertools.count() if state_dir.try_lock(f"counts-{n}"))
    gauge = values.MultiProcessValue(lambda: pid)  # type: ignore[no-untyped-call]
    count = values.MultiProcessValue(lambda: slot)  # type: ignore[no-untyped-call]
    return lambda kind, *rest, **named: (gauge if kind == "gauge" else count)(kind, *rest, **named)


def _metric(kind: Any, name: str, text: str, labels: tuple[str, ...], **options: object) -> Any:
    metric = kind(f"gateway_{name}", text, labels, registry=None, **options)
    return LabelledMetric(metric) if labels else metric


def _counter(name: str, text: str, *labels: str) -> Any:
    return _metric(prometheus.Counter, f"{name}_total", text, labels)


def _histogram(name: str, text: str, *labels: str) -> Any:
    return _metric(prometheus.Histogram, f"{name}_seconds", text, labels, buckets=_SECONDS)


def _gauge(name: str, text: str, *labels: str, mode: str = "livesum") -> Any:
    return _metric(prometheus.Gauge, name, text, labels, multiprocess_mode=mode)
