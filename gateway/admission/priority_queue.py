"""The order of the entries that wait for one model. No I/O."""

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from operator import attrgetter

from gateway.admission.entry import Priority, QueueEntry

_ARRIVAL = attrgetter("queued_at")
# How many may pass the oldest entry before it gets a turn: at first, and after half of its time.
_PASSES, _PASSES_WHEN_LATE = 4, 1
_Place = tuple[float, int, QueueEntry]  # when it is due, and a number that breaks ties


def group_of(entry: QueueEntry) -> Hashable:
    """Entries of one group are alike to admission: if one finds no permit, neither do the rest."""
    kind = entry.next_step, entry.probe, entry.committed, entry.alone, entry.size_class
    return entry.priority, entry.replicas, kind


class _Group:
    def __init__(self) -> None:
        self.by_arrival: OrderedDict[QueueEntry, _Place] = OrderedDict()
        self.by_deadline: list[_Place] = []
        self.cost = 0.0


class PriorityQueue:
    """Entries leave by priority, and then by deadline.

    Short deadlines could keep a patient entry waiting for ever, so the oldest gets regular turns.

    While callers keep hanging up, their deadlines mean nothing, and the order turns to newest
    first. The oldest are the next to give up, and Triton would work for callers who have left.

    Entries are kept in groups, so that those which wait for one busy replica can be passed over
    in one step, however many they are.
    """

    def __init__(self) -> None:
        self._levels: list[dict[Hashable, _Group]] = [{} for _ in Priority]
        self._passes = [0.0] * len(Priority)  # since the oldest entry last had a turn
        self._numbers = itertools.count()
        self._length = 0
        self.cost = 0.0  # the work of all entries
        self._giving_up = 0.0  # the share of recent entries whose caller hung up
        self._patience = 0.0  # how long those callers had waited

    def __len__(self) -> int:
        return self._length

    def __contains__(self, entry: QueueEntry) -> bool:
        group = self._levels[entry.priority].get(group_of(entry))
        return group is not None and entry in group.by_arrival

    def __iter__(self) -> Iterator[QueueEntry]:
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

    def serves_newest_first(self, like: QueueEntry) -> bool:
        return self.newest_first

    def first(self, now: float, skipped: Container[Hashable] = ()) -> QueueEntry | None:
        """The entry whose turn it is, outside the groups in `skipped`."""
        for level, passes in zip(self._levels, self._passes, strict=True):
            if level and (groups := [group for key, group in level.items() if key not in skipped]):
                if passes:
                    oldest = _oldest(groups)
                    if passes >= self._passes_allowed(oldest, now):
                        return oldest
                if self.newest_first:
                    return max([next(reversed(each.by_arrival)) for each in groups], key=_ARRIVAL)
                return min([group.by_deadline[0] for group in groups])[2]
        return None

    def most_patient(self, like: QueueEntry) -> QueueEntry:
        """The entry with the latest deadline in the same group."""
        return self._levels[like.priority][group_of(like)].by_deadline[-1][2]

    def _passes_allowed(self, oldest: QueueEntry, now: float) -> float:
        waited = now - oldest.queued_at
        if self.newest_first and waited < 2 * self._patience:
            return math.inf
        return _PASSES if waited < oldest.deadline - now else _PASSES_WHEN_LATE

    def add(self, entry: QueueEntry) -> None:
        level, key = self._levels[entry.priority], group_of(entry)
        group = level.get(key) or level.setdefault(key, _Group())
        place = group.by_arrival[entry] = (
            entry.deadline + entry.gives_way,
            next(self._numbers),
            entry,
        )
        insort(group.by_deadline, place)
        group.cost += entry.work
        self.cost += entry.work
        self._length += 1

    def take(self, entry: QueueEntry) -> None:
        """Removes an entry that has got its permit."""
        oldest = _oldest(list(self._levels[entry.priority].values()))
        passes = self._passes[entry.priority] + min(entry.weight / oldest.weight, 1.0)
        self._passes[entry.priority] = passes if entry.queued_at > oldest.queued_at else 0
        self.remove(entry)

    def remove(self, entry: QueueEntry, hung_up_after: float | None = None) -> None:
        level, key = self._levels[entry.priority], group_of(entry)
        group = level[key]
        del group.by_deadline[bisect_left(group.by_deadline, group.by_arrival.pop(entry)[:2])]
        group.cost -= entry.work
        if not group.by_arrival:
            del level[key]
        self._length -= 1
        self.cost = self.cost - entry.work if self._length else 0.0
        self._giving_up += 0.1 * ((hung_up_after is not None) - self._giving_up)
        if hung_up_after is not None:
            self._patience = max(hung_up_after, 0.9 * self._patience)

    def ahead_of(self, entry: QueueEntry) -> tuple[float, float]:
        """About how many entries, and batch items, would be served before a new one."""
        count = cost = 0.0
        for level in self._levels[: entry.priority]:
            for group in level.values():
                count, cost = count + len(group.by_deadline), cost + group.cost
        if not self.newest_first:
            for group in self._levels[entry.priority].values():
                size = len(group.by_deadline)
                earlier = bisect_left(
                    group.by_deadline, (entry.deadline + entry.gives_way, math.inf)
                )
                served = min(earlier + earlier // _PASSES, size)
                count, cost = count + served, cost + group.cost * served / size
        return count, cost

    def first_to_shed(self, for_entry: QueueEntry) -> QueueEntry | None:
        """The entry that gives way to this one in a full queue."""
        return self.last_below(for_entry.priority)

    def last_below(self, priority: Priority) -> QueueEntry | None:
        """The newest entry of the lowest priority, if that is lower than `priority`."""
        for level in reversed(self._levels[priority + 1 :]):
            newest = [next(reversed(group.by_arrival)) for group in level.values()]
            if sheddable := [entry for entry in newest if not entry.committed]:
                return max(sheddable, key=_ARRIVAL)
        return None


def _oldest(groups: list[_Group]) -> QueueEntry:
    if len(groups) == 1:
        return next(iter(groups[0].by_arrival))
    return min([next(iter(group.by_arrival)) for group in groups], key=_ARRIVAL)
