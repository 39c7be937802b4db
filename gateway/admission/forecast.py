"""How quickly a model's queue will move, given the replicas that serve it. No I/O."""

import math
from dataclasses import dataclass

from gateway.admission.capacity import ReplicaCapacity

# The start of a burst is not typical. So no wait counts as longer than this many times the time for
# which the model has been measured under load.
HORIZON = 10


@dataclass(frozen=True, slots=True)
class Forecast:
    """By Little's law: each permit serves one entry in the time for which a permit is held."""

    per_item: float = 0.0  # seconds
    per_entry: float = 0.0  # where `max_inflight` is set
    horizon: float = 0.0  # the longest wait that it is trusted to predict
    trust: float = 1.0  # a burst's first calls are slow, since its first batches are not full

    def wait(self, entries: float, items: float) -> float:
        return max(entries * self.per_entry, items * self.per_item)

    def certain_wait(self, entries: float, items: float) -> float:
        return min(self.trust * self.wait(entries, items), self.horizon)

    def entries_within(self, seconds: float, cost: int) -> int:
        """How many entries of this cost are served in that time."""
        each = self.wait(1, cost)
        return max(math.floor(seconds / each), 0) if each else 0


def forecast(capacities: list[ReplicaCapacity], entries: int, now: float) -> Forecast:
    """For a queue of so many entries."""
    item_rates, entry_rates, measured, trust = [], [], 0.0, 1.0
    for capacity in capacities:
        limit, latency = capacity.limit, capacity.estimate(now)
        permits = max(limit.value, limit.parallel)
        if latency.known(now):
            calls = entries // len(capacities)
            held = latency.held(permits, calls)
            if (seconds := latency.seconds_under_load(now)) > measured:
                measured, trust = seconds, seconds / (seconds + held)
        elif capacity.streams and capacity.load >= limit.value:
            # Too few streams have ended to tell. Those that run are taken to be half way.
            held = 2 * (now - capacity.last_granted)
            measured = max(measured, held / 2)
        else:
            continue
        item_rates.append(permits / max(held, 1e-6))
        if cap := capacity.cap:
            if latency.known(now):
                held = latency.held(max(capacity.load, limit.parallel), calls)
            entry_rates.append(cap.size / max(held, 1e-6))
    if not item_rates:
        return Forecast()
    known = len(item_rates) / len(capacities)  # the rest are taken to be as quick
    per_item, per_entry = known / sum(item_rates), known / sum(entry_rates or [math.inf])
    return Forecast(per_item, per_entry, HORIZON * measured, trust)
