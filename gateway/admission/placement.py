"""Which replica a job goes to, and whether it would be answered in time there. No I/O."""

from gateway.admission import refusals
from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.job import Job
from gateway.errors import Unavailable

# A replica is slow if it takes this many times as long as the quickest, and so many seconds more.
_SLOW_FACTOR, _SLOW_SECONDS = 2.0, 0.01


class Replicas(dict[str, ReplicaCapacity]):
    """Those that have one version of a model, by address."""

    capped = False  # `max_inflight` is set

    def candidates(self, job: Job, now: float) -> list[ReplicaCapacity]:
        serving = [capacity for capacity in self.values() if capacity.serves(job)]
        if len(serving) < 2:
            return serving
        best = min([capacity.standby_at(now) for capacity in serving])
        return [capacity for capacity in serving if capacity.standby_at(now) is best]

    def all_busy(self, job: Job, now: float) -> bool:
        """Whether each instance that the job could use has a call of this worker's."""
        candidates = self.candidates(job, now)
        return bool(candidates) and all(c.inflight >= c.limit.model.instances for c in candidates)

    @property
    def fault(self) -> str:
        """What health says is wrong with the model on any of them."""
        return next((each.fault for each in self.values() if each.fault), "")

    @property
    def paused(self) -> bool:
        return any(each.standby is Standby.PAUSED for each in self.values())

    @property
    def opens_soon(self) -> bool:
        """Whether a job may get its permit at any moment, with no call having ended."""
        return self.paused or any(each.draining or each.alone_inside for each in self.values())

    def unavailable(self, model: str) -> Unavailable:
        return refusals.unavailable(model, self.fault)


def place(
    job: Job, candidates: list[ReplicaCapacity], now: float, arriving: bool
) -> ReplicaCapacity | None:
    """Takes a slot of the least loaded replica that would answer in time. Slow ones come last.

    An arriving job gets an idle instance whatever the estimates say. Otherwise a few slow calls
    could lock everybody out, with no call to show that the model has recovered.
    """
    slow = []
    if len(candidates) > 1:
        slow = _slow_among(candidates, now)
        candidates.sort(key=lambda c: (c in slow, c.load / c.limit.value, c.last_granted))
        for capacity in slow:
            capacity.passed_over += arriving
    for capacity in candidates:
        if arriving and capacity not in slow:
            capacity.limit.note_timeout(job.deadline - now, now)
        if not capacity.has_room(job, now):
            continue
        wanted = capacity.in_time(job, now) or (
            capacity not in slow
            and (
                job.committed
                or (arriving and capacity.has_idle_instance(job))
                or not capacity.latency.known(now)
            )
        )
        if wanted and capacity.take(job, now):
            return capacity
    return None


def time_to_answer(job: Job, candidates: list[ReplicaCapacity], now: float, at_best: bool) -> float:
    """The seconds from a permit to the answer on the quickest replica, or 0 if that is not known.

    `at_best`: as if the calls that are there now had ended.
    """
    slow = _slow_among(candidates, now)
    if not all(each.latency.known(now) or each in slow for each in candidates):
        return 0.0
    times = [each.time_to_answer(job, 0 if at_best else each.load, now) for each in candidates]
    return min(times, default=0.0)


def _slow_among(candidates: list[ReplicaCapacity], now: float) -> list[ReplicaCapacity]:
    if len(candidates) < 2:
        return []
    speeds = [capacity.speed(now) for capacity in candidates]
    if max(speeds) <= _SLOW_SECONDS:
        return []
    bound = _SLOW_FACTOR * min(filter(None, speeds), default=0.0) + _SLOW_SECONDS
    return [each for each, speed in zip(candidates, speeds, strict=True) if speed > bound]
