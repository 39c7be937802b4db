"""The order of the entries that wait for a model which tenants share. No I/O.

Each tenant has a PriorityQueue, and the tenants take turns by virtual time. So a priority counts
only within its tenant. Probes and the later steps of sequences belong to no turn, and go first.
"""

import heapq
import itertools
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from gateway.admission.entry import Priority, QueueEntry
from gateway.admission.priority_queue import PriorityQueue, group_of
from gateway.admission.shares import Account, Shares

# What takes a pass over all waiting tenants is done this often, and less often when they are many.
_SURVEY_LASTS, _SURVEY_PER_TENANT = 0.02, 0.0002


@dataclass(eq=False, slots=True)
class _TenantQueue:
    account: Account
    entries: PriorityQueue = field(default_factory=PriorityQueue)
    turn: int = -1  # the number of its one valid item in the heap

    @property
    def length_for_share(self) -> float:
        return len(self.entries) / self.account.share


class _Survey:
    """How many of the waiting items get their turn while virtual time goes on by some amount."""

    def __init__(self, queues: Iterable[_TenantQueue]) -> None:
        # Each tenant's items, and the virtual time that one of them takes.
        self._tenants = {q: (q.entries.cost, q.account.time_per_item) for q in queues}
        ordered = sorted(self._tenants.values(), key=lambda each: each[0] * each[1])
        self._empty_after = [items * each for items, each in ordered]
        self._items = [0, *itertools.accumulate(items for items, _ in ordered)]
        self._rates = [0, *itertools.accumulate(1 / each for _, each in reversed(ordered))][::-1]
        self.longest = max(self._tenants, key=lambda q: q.length_for_share, default=None)

    def items_of_others(self, own: _TenantQueue, within: float) -> float:
        emptied = bisect_right(self._empty_after, within)
        items, each = self._tenants.get(own, (0, 1.0))
        everyones = self._items[emptied] + within * self._rates[emptied]
        return max(everyones - min(items, within / each), 0.0)


class FairQueue:
    """It has the methods of a PriorityQueue."""

    def __init__(self, shares: Shares, clock: Callable[[], float]) -> None:
        self.shares = shares
        self.cost = 0.0
        self._clock = clock
        self._length = 0
        self._urgent = PriorityQueue()
        self._queues: dict[str, _TenantQueue] = {}
        self._active: dict[_TenantQueue, None] = {}  # those that hold entries
        self._groups = Counter[Hashable]()
        self._heap: list[tuple[float, int, _TenantQueue]] = []
        self._numbers = itertools.count()
        self._survey, self._survey_until = _Survey(()), 0.0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._entries_like(entry)

    def __iter__(self) -> Iterator[QueueEntry]:
        """In order, as far as the estimated costs tell."""

        def turns(queue: _TenantQueue) -> Iterator[tuple[float, QueueEntry]]:
            time, each = queue.account.time[0], queue.account.time_per_item
            for entry in queue.entries:
                yield time, entry
                time += each * entry.work

        merged = heapq.merge(*map(turns, self._active), key=itemgetter(0))
        return itertools.chain(self._urgent, map(itemgetter(1), merged))

    def serves_newest_first(self, like: QueueEntry) -> bool:
        return self._entries_like(like).newest_first

    def arrive(self, entry: QueueEntry) -> Account:
        """The account of a new entry's tenant, moved up if the tenant has been idle."""
        queue = self._queue_of(entry)
        self.shares.account(entry.tenant, entry.settings)  # its share may have been changed
        if not queue.entries:
            self.shares.resume(queue.account)
        return queue.account

    def first(self, now: float, skipped: Container[Hashable] = ()) -> QueueEntry | None:
        if self._urgent and (entry := self._urgent.first(now, skipped)):
            return entry
        if all(group in skipped for group in self._groups):
            return None
        passed, found = [], None
        while (queue := self._next_tenant(now)) and not (
            found := queue.entries.first(now, skipped)
        ):
            passed.append(heapq.heappop(self._heap))
        for item in passed:
            heapq.heappush(self._heap, item)
        return found

    def announce(self, now: float) -> None:
        queue = self._next_tenant(now)
        self.shares.announce(queue.account.time[0] if queue else None, now)

    def most_patient(self, like: QueueEntry) -> QueueEntry:
        return self._entries_like(like).most_patient(like)

    def add(self, entry: QueueEntry) -> None:
        if entry.priority is not Priority.URGENT:
            self.arrive(entry)
            self._groups[group_of(entry)] += 1
            if (queue := self._queue_of(entry)) not in self._active:
                self._active[queue] = None
                self._push(queue)
        self._entries_like(entry).add(entry)
        self.cost, self._length = self.cost + entry.work, self._length + 1

    def take(self, entry: QueueEntry) -> None:
        self._entries_like(entry).take(entry)
        self._removed(entry)

    def remove(self, entry: QueueEntry, hung_up_after: float | None = None) -> None:
        self._entries_like(entry).remove(entry, hung_up_after)
        self._removed(entry)

    def correct(self, entry: QueueEntry) -> None:
        """For a call that has ended. Its tenant may move forward."""
        self.shares.correct(entry)
        if entry.seconds < entry.charged and (queue := self._queue_of(entry)) in self._active:
            self._push(queue)

    def ahead_of(self, entry: QueueEntry) -> tuple[float, float]:
        count, cost = self._urgent.ahead_of(entry)
        if entry.priority is Priority.URGENT or self.cost < 1e-6:  # a probe costs nothing
            return count, cost
        queue, account = self._queue_of(entry), self.arrive(entry)
        own_count, own_cost = queue.entries.ahead_of(entry)
        within = account.time[0] - self.shares.present + own_cost * account.time_per_item
        others = self._surveyed(self._clock()).items_of_others(queue, max(within, 0.0))
        return count + own_count + others * self._length / self.cost, cost + own_cost + others

    def first_to_shed(self, for_entry: QueueEntry) -> QueueEntry | None:
        """From the tenant with the longest queue for its share, or else from the entry's own."""
        own, longest = self._queue_of(for_entry), self._surveyed(self._clock()).longest
        own_length = (len(own.entries) + 1) / own.account.share
        if longest and (
            longest.length_for_share > own_length or for_entry.priority is Priority.URGENT
        ):
            return longest.entries.last_below(Priority.URGENT)
        return own.entries.first_to_shed(for_entry)

    def _queue_of(self, entry: QueueEntry) -> _TenantQueue:
        if not (queue := self._queues.get(entry.tenant)):
            account = self.shares.account(entry.tenant, entry.settings)
            queue = self._queues[entry.tenant] = _TenantQueue(account)
        return queue

    def _entries_like(self, entry: QueueEntry) -> PriorityQueue:
        return self._urgent if entry.priority is Priority.URGENT else self._queue_of(entry).entries

    def _removed(self, entry: QueueEntry) -> None:
        self.cost, self._length = self.cost - entry.work, self._length - 1
        if entry.priority is Priority.URGENT:
            return
        self._groups[group := group_of(entry)] -= 1
        if not self._groups[group]:
            del self._groups[group]
        if not (queue := self._queue_of(entry)).entries:
            del self._active[queue]
            queue.turn = -1

    def _push(self, queue: _TenantQueue) -> None:
        queue.turn = next(self._numbers)
        heapq.heappush(self._heap, (queue.account.time[0], queue.turn, queue))

    def _next_tenant(self, now: float) -> _TenantQueue | None:
        """Leaves it on top of the heap. Times change in place, so each is checked on the way."""
        self._surveyed(now)
        heap = self._heap
        while heap:
            time, turn, queue = heap[0]
            if turn != queue.turn:
                heapq.heappop(heap)
            elif time < (latest := queue.account.time[0]):
                heapq.heapreplace(heap, (latest, turn, queue))
            else:
                return queue
        return None

    def _surveyed(self, now: float) -> _Survey:
        """Also sorts the tenants anew, since another worker's correction may move one forward."""
        if now >= self._survey_until:
            self._survey_until = now + _SURVEY_LASTS + _SURVEY_PER_TENANT * len(self._active)
            self._survey = _Survey(self._active)
            self._heap = sorted((q.account.time[0], q.turn, q) for q in self._active)
        return self._survey
