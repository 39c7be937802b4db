"""Which replica an entry goes to, and whether it would be answered in time there. No I/O."""

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.entry import QueueEntry

# A replica is slow if it takes this many times as long as the quickest, and so many seconds more.
_SLOW_FACTOR, _SLOW_SECONDS = 2.0, 0.01


def place(
    entry: QueueEntry, candidates: list[ReplicaCapacity], now: float, arriving: bool = False
) -> bool:
    """Grants a permit of the least loaded replica that would answer in time. Slow ones come last.

    An arriving entry gets an idle instance whatever the estimates say. Otherwise a few slow calls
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
            capacity.limit.note_timeout(entry.deadline - now, now)
        if not capacity.has_room(entry, now):
            continue
        wanted = capacity.in_time(entry, now) or (
            capacity not in slow
            and (
                entry.committed
                or (arriving and capacity.has_idle_instance(entry))
                or not capacity.latency.known(now)
            )
        )
        if wanted and capacity.grant(entry, now):
            return True
    return False


def time_to_answer(
    entry: QueueEntry, candidates: list[ReplicaCapacity], now: float, at_best: bool
) -> float:
    """The seconds from a permit to the answer on the quickest replica, or 0 if that is not known.

    `at_best`: as if the calls that are there now had ended.
    """
    slow = _slow_among(candidates, now)
    if not all(each.latency.known(now) or each in slow for each in candidates):
        return 0.0
    times = [each.time_to_answer(entry, 0 if at_best else each.load, now) for each in candidates]
    return min(times, default=0.0)


def _slow_among(candidates: list[ReplicaCapacity], now: float) -> list[ReplicaCapacity]:
    if len(candidates) < 2:
        return []
    speeds = [capacity.speed(now) for capacity in candidates]
    if max(speeds) <= _SLOW_SECONDS:
        return []
    bound = _SLOW_FACTOR * min(filter(None, speeds), default=0.0) + _SLOW_SECONDS
    return [each for each, speed in zip(candidates, speeds, strict=True) if speed > bound]
