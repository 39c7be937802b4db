"""The order of the jobs that wait for one model. No I/O.

Each tenant has a PriorityQueue, and the tenants take turns by virtual time. So a priority counts
only within its tenant. Probes and the later steps of sequences take no turns, and go first. Where
no tenants are set, nobody takes turns.
"""

import heapq
import itertools
from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from gateway.admission.job import Job, Permit
from gateway.admission.priority import Priority
from gateway.admission.priority_queue import PriorityQueue
from gateway.admission.shares import Account, Shares

# What takes a pass over all waiting tenants is done this often, and less often when they are many.
_SURVEY_LASTS, _SURVEY_PER_TENANT = 0.02, 0.0002


@dataclass(eq=False, slots=True)
class _TenantQueue:
    account: Account
    jobs: PriorityQueue = field(default_factory=PriorityQueue)
    turn: int = -1  # the number of its one valid item in the heap

    @property
    def length_for_share(self) -> float:
        return len(self.jobs) / self.account.share


class _Survey:
    """How many of the waiting items get their turn while virtual time goes on by some amount."""

    def __init__(self, queues: Iterable[_TenantQueue]) -> None:
        # Each tenant's items, and the virtual time that one of them takes.
        self._tenants = {q: (q.jobs.cost, q.account.time_per_item) for q in queues}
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
    def __init__(self) -> None:
        self.shares: Shares | None = None
        self.length = 0
        self.cost = 0.0  # the work of all jobs
        self._no_turn = PriorityQueue()
        self._queues: dict[str, _TenantQueue] = {}
        self._active: dict[_TenantQueue, None] = {}  # those that hold jobs
        self._groups = Counter[Hashable]()
        self._heap: list[tuple[float, int, _TenantQueue]] = []
        self._numbers = itertools.count()
        self._survey, self._survey_until = _Survey(()), 0.0

    def __iter__(self) -> Iterator[Job]:
        """In order, as far as the estimated costs tell."""

        def turns(queue: _TenantQueue) -> Iterator[tuple[float, Job]]:
            time, each = queue.account.time[0], queue.account.time_per_item
            for job in queue.jobs:
                yield time, job
                time += each * job.work

        merged = heapq.merge(*map(turns, self._active), key=itemgetter(0))
        return itertools.chain(self._no_turn, map(itemgetter(1), merged))

    def share(self, shares: Shares) -> None:
        jobs = sorted(self, key=lambda job: job.queued_at)
        for job in jobs:
            self.remove(job)
        self.shares = shares
        for job in jobs:
            self.add(job)

    def first(self, now: float, skipped: Container[Hashable]) -> Job | None:
        """The job whose turn it is, outside the groups in `skipped`."""
        if self._no_turn and (job := self._no_turn.first(now, skipped)):
            return job
        if all(group in skipped for group in self._groups):
            return None
        passed, found = [], None
        while (queue := self._next_tenant(now)) and not (found := queue.jobs.first(now, skipped)):
            passed.append(heapq.heappop(self._heap))
        for item in passed:
            heapq.heappush(self._heap, item)
        return found

    def jobs_like(self, job: Job) -> PriorityQueue:
        queue = self._queue_of(job)
        return queue.jobs if queue else self._no_turn

    def add(self, job: Job) -> None:
        queue = self._arrive(job)
        (queue.jobs if queue else self._no_turn).add(job)
        self.cost, self.length = self.cost + job.work, self.length + 1
        if queue:
            self._groups[job.group] += 1
            if queue not in self._active:
                self._active[queue] = None
                self._push(queue)

    def remove(self, job: Job, hung_up_after: float | None = None) -> None:
        queue, group = self._queue_of(job), job.group
        (queue.jobs if queue else self._no_turn).remove(job, hung_up_after)
        self.length -= 1
        self.cost = self.cost - job.work if self.length else 0.0
        if queue:
            self._groups[group] -= 1
            if not self._groups[group]:
                del self._groups[group]
            if not queue.jobs:
                del self._active[queue]
                queue.turn = -1

    def is_ahead(self, job: Job, now: float) -> bool:
        """Whether it is the turn of a tenant that waits in another worker."""
        if self.shares and (queue := self._arrive(job)):
            return self.shares.is_ahead_of_other_workers(queue.account, now)
        return False

    def announce(self, now: float) -> None:
        if self.shares:
            queue = self._next_tenant(now)
            self.shares.announce(queue.account.time[0] if queue else None, now)

    def correct(self, permit: Permit) -> None:
        """For a call that has ended. Its tenant may move forward."""
        if self.shares:
            self.shares.correct(permit)
            queue = self._queue_of(permit.lead)
            if queue and queue in self._active and permit.seconds < permit.charged:
                self._push(queue)

    def ahead_of(self, job: Job, now: float) -> tuple[float, float]:
        """About how many jobs, and batch items, would be served before a new one."""
        count, cost = self._no_turn.ahead_of(job)
        if not (self.shares and (queue := self._arrive(job))) or self.cost < 1e-6:
            return count, cost  # a probe costs nothing
        account, (own_count, own_cost) = queue.account, queue.jobs.ahead_of(job)
        within = account.time[0] - self.shares.present + own_cost * account.time_per_item
        others = self._surveyed(now).items_of_others(queue, max(within, 0.0))
        return count + own_count + others * self.length / self.cost, cost + own_cost + others

    def first_to_shed(self, for_job: Job, now: float) -> Job | None:
        """From the tenant with the longest queue for its share, or else of a lower priority."""
        own, longest = self._queue_of(for_job), self._surveyed(now).longest
        if longest and not (
            own and (len(own.jobs) + 1) / own.account.share >= longest.length_for_share
        ):
            return longest.jobs.last_below(Priority.URGENT)
        return self.jobs_like(for_job).last_below(for_job.priority)

    def _queue_of(self, job: Job) -> _TenantQueue | None:
        if not self.shares or job.priority is Priority.URGENT:
            return None
        if not (queue := self._queues.get(job.tenant)):
            account = self.shares.account(job.tenant, job.settings)
            queue = self._queues[job.tenant] = _TenantQueue(account)
        return queue

    def _arrive(self, job: Job) -> _TenantQueue | None:
        """A tenant that has been idle is moved up."""
        if self.shares and (queue := self._queue_of(job)):
            self.shares.account(job.tenant, job.settings)  # its share may have been changed
            if not queue.jobs:
                self.shares.resume(queue.account)
            return queue
        return None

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
