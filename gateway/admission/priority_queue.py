"""The order of the entries that wait for one model."""

import heapq
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator
from itertools import takewhile
from operator import attrgetter

from gateway.admission.entry import Priority, QueueEntry

_Group = OrderedDict[QueueEntry, None]
_ARRIVAL = attrgetter("queued_at")


def group_of(entry: QueueEntry) -> Hashable:
    """Entries of one group are alike to admission: if one finds no permit, neither do the rest."""
    return entry.priority, entry.replicas, entry.next_step, entry.probe, entry.committed


class PriorityQueue:
    """Entries leave by priority, and then oldest first.

    While callers keep hanging up, the order turns to newest first. The oldest are the next to
    give up, and Triton would work for callers who have left.

    Entries are kept in groups, so that those which wait for one busy replica can be passed over
    in one step, however many they are.
    """

    def __init__(self) -> None:
        self._levels: list[dict[Hashable, _Group]] = [{} for _ in Priority]
        self._counts = [0] * len(Priority)
        self._costs = [0] * len(Priority)
        self._length = 0
        self._giving_up = 0.0  # the share of recent entries whose caller hung up

    def __len__(self) -> int:
        return self._length

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._levels[entry.priority].get(group_of(entry), ())

    def in_order(self, skipped: Container[Hashable] = ()) -> Iterator[QueueEntry]:
        """The caller may add groups to `skipped` as it goes."""
        newest_first = self.newest_first
        for level in self._levels:
            if level:
                groups = [
                    _until_skipped(reversed(group) if newest_first else group, key, skipped)
                    for key, group in level.items()
                ]
                yield from heapq.merge(*groups, key=_ARRIVAL, reverse=newest_first)

    @property
    def newest_first(self) -> bool:
        return self._giving_up > 0.15

    def add(self, entry: QueueEntry) -> None:
        self._levels[entry.priority].setdefault(group_of(entry), OrderedDict())[entry] = None
        self._count(entry, 1)

    def remove(self, entry: QueueEntry, gave_up: bool = False) -> None:
        level, key = self._levels[entry.priority], group_of(entry)
        del level[key][entry]
        if not level[key]:
            del level[key]
        self._count(entry, -1)
        self._giving_up += 0.1 * (gave_up - self._giving_up)

    def _count(self, entry: QueueEntry, sign: int) -> None:
        self._length += sign
        self._counts[entry.priority] += sign
        self._costs[entry.priority] += sign * entry.cost

    def cost_ahead(self, priority: Priority) -> int:
        """The batch items that would be served before a new entry of this priority."""
        return sum(self._costs[: priority + (not self.newest_first)])

    def count_ahead(self, priority: Priority) -> int:
        return sum(self._counts[: priority + (not self.newest_first)])

    def first_to_shed(self, for_priority: Priority) -> QueueEntry | None:
        """The newest entry of the lowest priority, if that is lower than `for_priority`."""
        for level in reversed(self._levels[for_priority + 1 :]):
            newest = [next(reversed(group)) for group in level.values()]
            if sheddable := [entry for entry in newest if not entry.committed]:
                return max(sheddable, key=_ARRIVAL)
        return None


def _until_skipped(
    entries: Iterable[QueueEntry], key: Hashable, skipped: Container[Hashable]
) -> Iterator[QueueEntry]:
    return takewhile(lambda _: key not in skipped, entries)
