"""One replica's models and their counters, as its last poll found them. No I/O."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gateway.tensors.model import Model, Timing


class Counters(NamedTuple):
    """Triton's statistics for one version of a model, over all clients."""

    executions: int = 0
    failures: int = 0
    requests: int = 0
    queue_ns: int = 0
    compute_ns: int = 0
    failure_ns: int = 0  # from their arrival
    finished: int = 0  # requests, whether they succeeded or not
    last_inference_ms: int = 0  # by the wall clock of Triton's machine
    failed_rows: int = 0  # of requests that ran and then failed, where the backend counts those
    cache_hits: int = 0
    # Sums over the executions, which are all that a line through their rows and times needs.
    batches: int = 0
    rows: int = 0
    rows_squared: int = 0
    batch_ns: int = 0
    row_ns: int = 0  # of their rows times their time

    @classmethod
    def of(cls, stats: Any) -> "Counters":
        times = stats.inference_stats
        queue, fail, compute = times.queue, times.fail, _compute_ns(times)
        batches = rows = rows_squared = batch_ns = row_ns = 0
        for each in stats.batch_stats:
            size, count, ns = each.batch_size, each.compute_infer.count, _compute_ns(each)
            batches, rows = batches + count, rows + size * count
            rows_squared += size * size * count
            batch_ns, row_ns = batch_ns + ns, row_ns + size * ns
        finished, failed_rows = times.success.count + fail.count, rows - stats.inference_count
        more = fail.ns, finished, stats.last_inference, failed_rows, times.cache_hit.count
        sums = batches, rows, rows_squared, batch_ns, row_ns
        return cls(stats.execution_count, fail.count, queue.count, queue.ns, compute, *more, *sums)

    def since(self, earlier: "Counters") -> "Counters":
        if self.restarted_since(earlier):
            return self
        return Counters(*[now - before for now, before in zip(self, earlier, strict=True)])

    def restarted_since(self, earlier: "Counters") -> bool:
        """A model that is loaded afresh counts from zero."""
        return self.executions < earlier.executions or self.failures < earlier.failures

    def timing_since(self, earlier: "Counters") -> Timing | None:
        scale = (self.requests - earlier.requests) * 1e9
        if scale <= 0:
            return None
        queue, compute = self.queue_ns - earlier.queue_ns, self.compute_ns - earlier.compute_ns
        return Timing(queue / scale, compute / scale, (queue + compute) / 1e9)


def _compute_ns(times: Any) -> int:
    return int(times.compute_input.ns + times.compute_infer.ns + times.compute_output.ns)


class Catalog:
    """Holds only what Triton lists, so no caller can make it grow.

    Its dictionaries are replaced when they change, and never changed in place.
    """

    def __init__(self) -> None:
        self.models: dict[str, dict[str, Model]] = {}  # by name and version; "" is the latest
        self.by_key: dict[str, Model] = {}  # every version
        self.counters: dict[str, Counters] = {}  # by key
        self.timings: dict[str, Timing] = {}  # by key, between the last two polls
        self.counted_at = 0.0  # when Triton was asked for those counters

    def change_models(self, changes: Mapping[str, Model | None]) -> None:
        """By key. None removes one."""
        self.by_key = {key: model for key, model in {**self.by_key, **changes}.items() if model}
        self.models = {}
        for model in sorted(self.by_key.values(), key=lambda each: int(each.version)):
            versions = self.models.setdefault(model.name, {})
            versions[model.version] = versions[""] = model

    def change_counters(self, changes: Mapping[str, Counters | None], at: float) -> None:
        before, self.counted_at, self.timings = self.counters, at, {}
        if changes:
            self.counters = before.copy()
        for key, counters in changes.items():
            if counters is None:
                self.counters.pop(key, None)
                continue
            self.counters[key] = counters
            if key in before and (timing := counters.timing_since(before[key])):
                self.timings[key] = timing

    def timing(self, model: Model) -> Timing | None:
        """An ensemble has no queue of its own, and runs at the pace of its slowest step."""
        found = [self.timings[n] for n in model.steps or [model.key] if n in self.timings]
        if not found:
            return None
        execution, total = max(t.execution for t in found), max(t.total for t in found)
        return Timing(sum(t.queue for t in found), execution, total)
