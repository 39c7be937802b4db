"""The order of the jobs that wait for one model. No I/O."""

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from operator import attrgetter

from gateway.admission.job import Job
from gateway.admission.priority import Priority

_ARRIVAL = attrgetter("queued_at")
# How many may pass the oldest job before it gets a turn: at first, and after half of its time.
_PASSES, _PASSES_WHEN_LATE = 4, 1
_Place = tuple[float, int, Job]  # when it is due, and a number that breaks ties


def _group_of(job: Job) -> Hashable:
    """Jobs of one group are alike to admission: if one finds no permit, neither do the rest."""
    kind = job.next_step, job.probe, job.committed, job.alone, job.size_class, job.needs_room
    return job.priority, job.replicas, kind


class _Group:
    def __init__(self) -> None:
        self.by_arrival: OrderedDict[Job, _Place] = OrderedDict()
        self.by_deadline: list[_Place] = []
        self.cost = 0.0


class PriorityQueue:
    """Jobs leave by priority, and then by deadline.

    Short deadlines could keep a patient job waiting for ever, so the oldest gets regular turns.

    While callers keep hanging up, their deadlines mean nothing, and the order turns to newest
    first. The oldest are the next to give up, and Triton would work for callers who have left.

    Jobs are kept in groups, so that those which wait for one busy replica can be passed over
    in one step, however many they are.
    """

    def __init__(self) -> None:
        self._levels: list[dict[Hashable, _Group]] = [{} for _ in Priority]
        self._passes = [0] * len(Priority)  # since the oldest job last had a turn
        self._numbers = itertools.count()
        self._length = 0
        self.cost = 0.0  # the work of all jobs
        self._giving_up = 0.0  # the share of recent jobs whose caller hung up
        self._patience = 0.0  # how long those callers had waited

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Job]:
        """In order, but for the turns of the oldest."""
        for level in self._levels:
            if self.newest_first:
                newest = [reversed(group.by_arrival) for group in level.values()]
                yield from heapq.merge(*newest, key=_ARRIVAL, reverse=True)
            else:
                places = heapq.merge(*[group.by_deadline for group in level.values()])
                yield from (place[2] for place in places)

    @property
    def newest_first(self) -> bool:
        return self._giving_up > 0.15

    def first(self, now: float, skipped: Container[Hashable]) -> Job | None:
        """The job whose turn it is, outside the groups in `skipped`."""
        for level, passes in zip(self._levels, self._passes, strict=True):
            if level and (groups := [group for key, group in level.items() if key not in skipped]):
                if passes and passes >= self._passes_allowed(oldest := _oldest(groups), now):
                    return oldest
                if self.newest_first:
                    return max([next(reversed(each.by_arrival)) for each in groups], key=_ARRIVAL)
                return min([group.by_deadline[0] for group in groups])[2]
        return None

    def most_patient(self, like: Job) -> Job:
        """The job with the latest deadline in the same group."""
        return self._levels[like.priority][like.group].by_deadline[-1][2]

    def _passes_allowed(self, oldest: Job, now: float) -> float:
        waited = now - oldest.queued_at
        if self.newest_first and waited < 2 * self._patience:
            return math.inf
        return _PASSES if waited < oldest.deadline - now else _PASSES_WHEN_LATE

    def add(self, job: Job) -> None:
        level, job.group = self._levels[job.priority], _group_of(job)
        group = level.get(job.group) or level.setdefault(job.group, _Group())
        place = group.by_arrival[job] = job.deadline + job.gives_way, next(self._numbers), job
        insort(group.by_deadline, place)
        group.cost += job.work
        self.cost += job.work
        self._length += 1

    def count_turn(self, job: Job) -> None:
        """For a job that is getting its permit."""
        oldest = _oldest(list(self._levels[job.priority].values()))
        passes = self._passes[job.priority] + 1
        self._passes[job.priority] = passes if _age(job) > _age(oldest) else 0

    def remove(self, job: Job, hung_up_after: float | None = None) -> None:
        level, key, job.group = self._levels[job.priority], job.group, None
        group = level[key]
        del group.by_deadline[bisect_left(group.by_deadline, group.by_arrival.pop(job)[:2])]
        group.cost -= job.work
        if not group.by_arrival:
            del level[key]
        self._length -= 1
        self.cost = self.cost - job.work if self._length else 0.0
        self._giving_up += 0.1 * ((hung_up_after is not None) - self._giving_up)
        if hung_up_after is not None:
            self._patience = max(hung_up_after, 0.9 * self._patience)

    def ahead_of(self, job: Job) -> tuple[float, float]:
        """About how many jobs, and batch items, would be served before a new one."""
        count = cost = 0.0
        for level in self._levels[: job.priority]:
            for group in level.values():
                count, cost = count + len(group.by_deadline), cost + group.cost
        if not self.newest_first:
            for group in self._levels[job.priority].values():
                size = len(group.by_deadline)
                earlier = bisect_left(group.by_deadline, (job.deadline + job.gives_way, math.inf))
                count, cost = count + earlier, cost + group.cost * earlier / size
        return count, cost

    def last_below(self, priority: Priority) -> Job | None:
        """The newest job of the lowest priority, if that is lower than `priority`."""
        for level in reversed(self._levels[priority + 1 :]):
            newest = [next(reversed(group.by_arrival)) for group in level.values()]
            if sheddable := [job for job in newest if not job.committed]:
                return max(sheddable, key=_ARRIVAL)
        return None


def _age(job: Job) -> float:
    """One that gives way counts as having come so much later."""
    return job.queued_at + max(job.gives_way, 0)


def _oldest(groups: list[_Group]) -> Job:
    if len(groups) == 1:
        return next(iter(groups[0].by_arrival))
    return min([next(iter(group.by_arrival)) for group in groups], key=_age)
