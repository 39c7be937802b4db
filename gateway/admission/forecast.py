"""How quickly a model's queue will move, given the replicas that serve it. No I/O."""

import math
from dataclasses import dataclass

from gateway.admission.capacity import ReplicaCapacity

# The start of a burst is not typical, so a wait is believed only as far as the model has been
# measured under load: up to so many times that long, and half of it after so many seconds.
_HORIZON, _HALF_BELIEVED_AFTER = 10, 0.15


@dataclass(frozen=True, slots=True)
class Forecast:
    """By Little's law: each permit serves one job in the time for which a permit is held."""

    per_item: float = 0.0  # seconds
    per_job: float = 0.0  # where `max_inflight` is set
    measured: float = 0.0  # seconds under load
    first: float = 0.0  # until a permit is free, where streams hold them all

    def wait(self, jobs: float, items: float) -> float:
        return self.first + max(jobs * self.per_job, items * self.per_item)

    def certain_wait(self, jobs: float, items: float) -> float:
        believed = self.measured / (self.measured + _HALF_BELIEVED_AFTER)
        return min(believed * self.wait(jobs, items), _HORIZON * self.measured)

    def jobs_within(self, seconds: float, cost: float) -> int:
        """How many jobs of this cost get a permit in that time."""
        each = max(self.per_job, cost * self.per_item)
        return max(math.floor((seconds - self.first) / each), 0) if each else 0


def forecast(capacities: list[ReplicaCapacity], jobs: int, per_call: int, now: float) -> Forecast:
    """For a queue of so many jobs, of which `per_call` can share a call."""
    item_rates, job_rates, measured = [], [], 0.0
    silences = [_silence(capacity, now) for capacity in capacities]
    for capacity, silence in zip(capacities, silences, strict=True):
        limit, latency, calls = (
            capacity.limit,
            capacity.estimate(now),
            jobs // per_call // len(capacities),
        )
        if latency.known(now):
            # A long queue is judged by as many past calls, so that a few costly ones do not count
            # for all. The recent calls count if they were quicker: then the model has sped up.
            lately = latency.seconds_per_item(max(calls, 4 * limit.value)) * limit.value
            held = min(lately, latency.held(limit.position(limit.value)))
            measured = max(measured, latency.seconds_under_load(now), silence)
        elif silence:  # too few streams have ended, so those that run are taken to be half way
            held = 2 * silence
            measured = max(measured, silence)
        else:
            continue
        item_rates.append(max(limit.value, limit.parallel) / max(held, 1e-6))
        if capacity.cap:
            # Under the cap, a call waits behind fewer others than the limit would allow.
            now_ahead, most = (
                limit.ahead + limit.position(n) for n in (capacity.load, limit.value)
            )
            job_rates.append(per_call * capacity.cap.size / max(held * now_ahead / most, 1e-6))
    if not item_rates:
        return Forecast()
    known = len(item_rates) / len(capacities)  # the rest are taken to be as quick
    per_item, per_job = known / sum(item_rates), known / sum(job_rates or [math.inf])
    return Forecast(per_item, per_job, measured, min(silences) / 4)


def _silence(capacity: ReplicaCapacity, now: float) -> float:
    """For how long running streams have held every permit, with none of them ending."""
    full = capacity.load >= capacity.limit.value or (capacity.cap and capacity.cap.full)
    return now - capacity.last_granted if capacity.streams and full else 0.0
