"""Whether there is capacity to spare for a shadow. No I/O and no clock.

Two models on one Triton may share a CPU or a GPU, and nothing shows whether they do. So a shadow
gives way to the callers of every model there, and an idle instance of its own is not enough.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from gateway.triton.catalog import Catalog, Counters

MAX_RUNNING = 8  # shadows of one rollout in one worker
# Of the time, over all workers and gateways. Without it, a busy model's rollout would never end.
_SHARE_AT_FULL_LOAD = 0.01
_BUSY_INSTANCES = 0.6  # they may well outnumber the cores


@dataclass(slots=True)
class Crowding:
    """Which models of one replica are busy. Triton's counters cover all gateways and clients."""

    _busy: set[str] = field(default_factory=set)  # model keys
    _counters: dict[str, Counters] = field(default_factory=dict)
    _counted_at: float = 0.0

    def of(self, catalog: Catalog, ignored: Container[str]) -> bool:
        """Whether any is, but for the `ignored`."""
        if (seconds := catalog.counted_at - self._counted_at) > 0.25:
            self._busy = set()
            for key, counters in catalog.counters.items():
                new = counters.since(self._counters.get(key, counters))
                inside = (new.queue_ns + new.compute_ns) / 1e9 / seconds  # by Little's law
                model = catalog.by_key.get(key)
                if model and inside > max(_BUSY_INSTANCES * model.instances, 1):
                    self._busy.add(key)
            self._counters, self._counted_at = catalog.counters, catalog.counted_at
        return any(key not in ignored for key in self._busy)


@dataclass(slots=True)
class Allowance:
    """One rollout's shadows in one worker."""

    running: int = 0
    _ended_at: float = 0.0
    _took: float = 0.0

    def admits(self, is_full: bool, sharers: int, now: float) -> bool:
        if not is_full:
            return self.running < MAX_RUNNING
        rest = self._took * sharers / _SHARE_AT_FULL_LOAD
        return not self.running and now >= self._ended_at + rest

    def end(self, began: float, now: float) -> None:
        self.running -= 1
        self._ended_at, self._took = now, now - began
