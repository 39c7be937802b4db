"""Which waiting jobs share a call. No I/O.

Nothing waits for a call to fill. A job goes at once if an instance is idle, or if no call like it
is on its way. Otherwise it could only wait in Triton, so it is *held* here instead. It leaves with
its like when an instance becomes idle, or when they fill a batch.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from gateway.admission.job import Job

_MAX_CALL_BYTES = 32 * 2**20
# The call ahead may be stuck. So a job is held for at most this share of its time, and for a second
# or the length of one call.
_SHARE_OF_TIME, _LONGEST_HOLD = 0.25, 1.0


@dataclass(eq=False, slots=True)
class Alike:
    """The jobs that could share a call. Either all of them are held, or all are in the queue."""

    key: Hashable
    max_rows: int
    jobs: dict[Job, None] = field(default_factory=dict)  # in order of arrival
    rows: int = 0
    size: int = 0
    calls: int = 0  # that are on their way
    call_seconds: float = 0.0  # of the last that ended
    batching_until: float = 0.0  # Triton may be holding the last of those back, for more rows

    @property
    def full(self) -> bool:
        return self.rows >= self.max_rows or self.size >= _MAX_CALL_BYTES

    def sharing_with(self, lead: Job, queue: Iterable[Job]) -> list[Job]:
        """If not all fit, the queue's order decides. A large reply needs a permit of its own."""
        crowded = self.rows > self.max_rows and next(iter(self.jobs)).group is not None
        rows, size, jobs = lead.rows, lead.size, [lead]
        for job in filter(self.jobs.__contains__, queue) if crowded else self.jobs:
            if job is lead or job.needs_room:
                continue
            rows, size = rows + job.rows, size + job.size
            if rows > self.max_rows or size > _MAX_CALL_BYTES:
                break
            jobs.append(job)
        return jobs


class Merging:
    def __init__(self) -> None:
        self.of: dict[Job, Alike] = {}  # for each job that waits
        self.held: dict[Alike, float] = {}  # each with the time at which it is due
        self._by_key: dict[Hashable, Alike] = {}  # while any of its jobs waits or is on its way

    def add(self, job: Job) -> Alike:
        if not (alike := self._by_key.get(key := _key_of(job))):
            alike = self._by_key[key] = Alike(key, job.model.max_batch)
        self.of[job], alike.jobs[job] = alike, None
        alike.rows += job.rows
        alike.size += job.size
        return alike

    def hold(self, alike: Alike, job: Job, max_wait: float, now: float) -> float:
        """Returns when they are due. `now` takes along only what comes before the next tick."""
        due = now
        if now >= alike.batching_until and not job.alone:
            share = _SHARE_OF_TIME * min(job.deadline - now, max_wait)
            due += min(share, max(_LONGEST_HOLD, alike.call_seconds))
        due = self.held[alike] = min(due, self.held.get(alike, math.inf))
        return due

    def remove(self, job: Job) -> None:
        if alike := self.of.pop(job, None):
            del alike.jobs[job]
            alike.rows -= job.rows
            alike.size -= job.size
            if not alike.jobs:
                self.held.pop(alike, None)
                self._forget_if_unused(alike)

    def call_began(self, lead: Job, now: float) -> None:
        alike = self.of[lead]
        alike.calls += 1
        if now >= alike.batching_until:
            alike.batching_until = now + lead.model.batch_delay

    def call_ended(self, lead: Job, seconds: float) -> None:
        alike = self._by_key[_key_of(lead)]
        alike.calls, alike.call_seconds = alike.calls - 1, seconds
        self._forget_if_unused(alike)

    def _forget_if_unused(self, alike: Alike) -> None:
        if not (alike.calls or alike.jobs):
            del self._by_key[alike.key]


def _key_of(job: Job) -> Hashable:
    return job.merge_key, job.priority, job.replicas, job.alone, job.model.max_batch
