"""One replica's models and their counters. Each poll updates them, so requests need not ask."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from gateway.tensors.model import Model, Timing, model_key
from gateway.triton.model_config import describe_all

_CONFIG_MAX_AGE = 1.0  # seconds; a model that is in use has its config read again after this
# Each poll also reads this many of the oldest configs, so its cost does not grow with idle models.
_REREADS_PER_POLL = 2
_IDLE_CONFIG_MAX_AGE = 4.0


@dataclass(frozen=True, slots=True)
class Counters:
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

    @classmethod
    def of(cls, stats: Any) -> "Counters":
        times = stats.inference_stats
        compute = times.compute_input.ns + times.compute_infer.ns + times.compute_output.ns
        queue, fail = times.queue, times.fail
        rows = sum(each.batch_size * each.compute_infer.count for each in stats.batch_stats)
        finished, failed_rows = times.success.count + fail.count, rows - stats.inference_count
        more = fail.ns, finished, stats.last_inference, failed_rows
        return cls(stats.execution_count, fail.count, queue.count, queue.ns, compute, *more)

    def since(self, earlier: "Counters") -> "Counters":
        if self.restarted_since(earlier):
            return self
        return Counters(*[getattr(self, each) - getattr(earlier, each) for each in self.__slots__])

    def restarted_since(self, earlier: "Counters") -> bool:
        """A model that is loaded afresh counts from zero."""
        return self.executions < earlier.executions or self.failures < earlier.failures

    def timing_since(self, earlier: "Counters") -> Timing | None:
        scale = (self.requests - earlier.requests) * 1e9
        if scale <= 0:
            return None
        queue, compute = self.queue_ns - earlier.queue_ns, self.compute_ns - earlier.compute_ns
        return Timing(queue / scale, compute / scale, (queue + compute) / 1e9)


class Catalog:
    """Holds only what Triton lists, so no caller can make it grow."""

    def __init__(self, read_config: Callable[[str, str], Awaitable[Any | None]]) -> None:
        self.models: dict[str, dict[str, Model]] = {}  # by name and version; "" is the latest
        self.by_key: dict[str, Model] = {}  # every version
        self.counters: dict[str, Counters] = {}  # by key
        self.timings: dict[str, Timing] = {}  # by key, between the last two updates
        self.counted_at = 0.0  # when Triton was asked for those counters
        self.used: set[str] = set()
        self._read_config = read_config
        self._configs: dict[tuple[str, str], tuple[float, Any]] = {}
        self._changed: set[str] = set()  # names whose configs the next update must read

    def forget_configs(self) -> None:
        self._configs = {}

    async def has_changed(self, name: str) -> bool:
        """Asks Triton. If so, the next update reads the configs of all the model's versions."""
        newest = self.models.get(name, {}).get("")
        known = newest and self._configs.get((name, newest.version))
        if not known or await self._read_config(name, "") == known[1]:
            return False
        self._changed.add(name)
        return True

    async def update(self, model_stats: Any) -> None:
        counters = {model_key(each.name, each.version): Counters.of(each) for each in model_stats}
        reloaded = {n for n, c in counters.items() if c.restarted_since(self.counters.get(n, c))}

        listed = [(stats.name, stats.version) for stats in model_stats]
        configs = {key: self._configs[key] for key in listed if key in self._configs}
        now = monotonic()
        by_age = sorted(configs, key=lambda key: configs[key][0])
        stale = [key for key in by_age if now - configs[key][0] > _CONFIG_MAX_AGE]
        due = {k for k in stale[:_REREADS_PER_POLL] if now - configs[k][0] > _IDLE_CONFIG_MAX_AGE}
        due |= {key for key in stale if key[0] in self.used}
        due |= {key for key in configs if model_key(*key) in reloaded or key[0] in self._changed}
        self._changed = set()
        self.used -= {name for name, _ in due}
        changed = False
        for key in listed:
            if (key in due or key not in configs) and (config := await self._read_config(*key)):
                changed |= key not in configs or configs[key][1] != config
                configs[key] = now, config
        if changed or configs.keys() != self._configs.keys() or not configs:
            self.models = describe_all({key: config for key, (_, config) in configs.items()})
            self.by_key = {m.key: m for versions in self.models.values() for m in versions.values()}
        self._configs = configs

        self.timings = {
            name: timing
            for name, earlier in self.counters.items()
            if name in counters and (timing := counters[name].timing_since(earlier))
        }
        self.counters = counters

    def timing(self, model: Model) -> Timing | None:
        """An ensemble has no queue of its own, and runs at the pace of its slowest step."""
        found = [self.timings[n] for n in model.steps or [model.key] if n in self.timings]
        if not found:
            return None
        execution, total = max(t.execution for t in found), max(t.total for t in found)
        return Timing(sum(t.queue for t in found), execution, total)
