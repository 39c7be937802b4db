"""The queue of one version of a model: an entry gets a permit, waits, or is refused. No I/O."""

import math
from collections.abc import Callable, Hashable

from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.engine_limit import EngineLimit
from gateway.admission.entry import Outcome, Priority, QueueEntry
from gateway.admission.fair_queue import FairQueue
from gateway.admission.model_time import ModelTime
from gateway.admission.placement import place, time_to_answer
from gateway.admission.priority_queue import PriorityQueue, group_of
from gateway.admission.shares import Shares
from gateway.admission.shedding import Shedding
from gateway.admission.size_costs import SizeCosts
from gateway.errors import GatewayError
from gateway.runtime.shared_numbers import LocalNumbers, Numbers

REVIEW_EVERY = 0.05  # seconds; the owner calls `dispatch` at least so often while entries wait
TURNS_EVERY = 0.005  # and so often while `opens_soon`
_HURRY_LASTS = 5.0
_REVIEW_PER_ENTRY = 0.00004  # a longer queue is reviewed less often, so the cost stays the same


class ModelQueue:
    def __init__(
        self,
        model: str,
        clock: Callable[[], float],
        cpu_wait: Callable[[], float] = lambda: 0.0,
        numbers: Numbers | None = None,
    ) -> None:
        self.capacities: dict[str, ReplicaCapacity] = {}  # by the replica's address
        self.waiting: PriorityQueue | FairQueue = PriorityQueue()
        self.fair: FairQueue | None = None  # the same as `waiting`, once tenants are set
        self.held_back = False  # its next entry gives way to a tenant in another worker
        self._numbers = numbers or LocalNumbers()
        self.model = model
        self._clock = clock
        self.shedding = Shedding(self, clock, cpu_wait)
        self.sizes = SizeCosts()
        self._shortest = [(math.inf, 0.0)] * len(Priority)  # recent timeouts, and when they came
        self._review_at = self._released_at = 0.0

    def share_among_tenants(self, model_key: str) -> None:
        if self.fair is None:
            self.fair = FairQueue(Shares(self._numbers, model_key), self._clock)
            for entry in sorted(self.waiting, key=lambda each: each.queued_at):
                self.fair.add(entry)
            self.waiting = self.fair

    def serves(self, entry: QueueEntry) -> bool:
        """Whether any replica could take this entry, now or after a wait."""
        return bool(self.candidates(entry))

    def try_enter(self, entry: QueueEntry) -> bool:
        """Grants a free permit, if there is one that would do the entry any good."""
        now = entry.queued_at = self._clock()
        self.sizes.weigh(entry, now)
        if not (entry.piece or entry.probe):
            timeout, (shortest, seen_at) = entry.deadline - now, self._shortest[entry.priority]
            if timeout < 1.1 * shortest or now > seen_at + _HURRY_LASTS:
                self._shortest[entry.priority] = timeout, now
        # A free permit is normally one that no waiting entry can use. Under `max_inflight`,
        # though, another worker may have freed one unnoticed, and those who wait come first.
        if self.waiting and (self.held_back or self.capped):
            self.dispatch()
        if self.fair is not None and self._gives_way(entry, now):
            self.held_back = True
            return False
        if granted := place(entry, self.candidates(entry), now, arriving=True):
            self._begin(entry)
        return granted

    def _gives_way(self, entry: QueueEntry, now: float) -> bool:
        """Whether it is the turn of a tenant that waits in another worker."""
        if self.fair is None or entry.priority is Priority.URGENT:
            return False
        ahead = self.fair.shares.is_ahead_of_other_workers(self.fair.arrive(entry), now)
        return ahead and all(each.is_contended() for each in self.candidates(entry))

    def _begin(self, entry: QueueEntry) -> None:
        if entry.probe:
            return
        capacity = self.capacities[entry.address]
        if not capacity.model_time:
            capacity.model_time = ModelTime(self._numbers, entry.address, capacity.limit.model.key)
        capacity.model_time.begin(entry)
        if self.fair is not None:
            self.fair.shares.charge(entry, in_turn=entry.priority is not Priority.URGENT)
            if capacity.limit.model.decoupled and not capacity.limit.model.sequence_slots:
                capacity.engine = capacity.engine or EngineLimit()
                capacity.engine.sent(entry)

    def wait(self, entry: QueueEntry, outcome: Outcome) -> None:
        """Queues the entry, or raises if it is refused."""
        if not entry.committed:
            self.shedding.refuse_if_hopeless(entry)
        max_queued = entry.settings.limits.max_queued_requests
        if len(self.waiting) >= max_queued:
            if shed := self.waiting.first_to_shed(entry):
                self.refuse(shed, self.shedding.full(entry))
            elif len(self.waiting) >= 2 * max_queued:  # only committed entries get this far
                raise self.shedding.full(entry)
        entry.outcome = outcome
        self.waiting.add(entry)
        self._announce()

    def leave(self, entry: QueueEntry, hung_up: bool) -> None:
        if entry in self.waiting:
            now = self._clock()
            self.waiting.remove(entry, now - entry.queued_at if hung_up else None)
            if hung_up and self.waiting.serves_newest_first(entry):
                for capacity in self.capacities.values():
                    capacity.limit.note_timeout(now - entry.queued_at, now)
            self._announce()

    def refuse(self, entry: QueueEntry, error: GatewayError) -> None:
        if entry in self.waiting:
            self.waiting.remove(entry)
            if entry.outcome and not entry.outcome.done():
                entry.outcome.set_exception(error)

    def waited_too_long(self, entry: QueueEntry) -> None:
        self.refuse(entry, self.shedding.waited_too_long(entry))

    def release(self, entry: QueueEntry, answered_after: float | None = None) -> None:
        """Takes a permit back. `answered_after` is the time to the first response, if any came."""
        capacity, backlog = self.capacities[entry.address], bool(self.waiting)
        now = self._released_at = self._clock()
        if answered_after is not None and not entry.probe:
            capacity.record(entry, answered_after, backlog, now)
        if capacity.model_time and not entry.probe:
            limit = capacity.limit
            is_engine = limit.side_by_side and limit.model.decoupled
            ran, entry.seconds = capacity.model_time.end(entry, limit.model, is_engine, now)
            if entry.size and answered_after is not None and not entry.alone:
                self.sizes.record(entry, ran, now)
            if is_engine and capacity.engine:
                entry.seconds = max(entry.seconds - capacity.engine.waited(entry), 0.0)
            if self.fair is not None:
                self.fair.correct(entry)
        capacity.release(entry)
        if backlog:
            self.dispatch(after_one_alone=entry.alone)

    def dispatch(self, after_one_alone: bool = False) -> None:
        """Hands out the free permits, and refuses the entries that can no longer be in time."""
        now, blocked, self.held_back = self._clock(), set[Hashable](), False
        for capacity in self.capacities.values():
            capacity.draining = False
        while entry := self.waiting.first(now, blocked):
            if after_one_alone and entry.alone:  # the others get every second turn
                blocked.add(group_of(entry))
                continue
            if self.fair is not None and self._gives_way(entry, now):
                self.held_back = True
                break
            if self._settle(entry, now):
                if entry.address and entry.priority is not Priority.URGENT and self._all_full():
                    break
                continue
            # A slow replica may have room for an entry that has more time.
            other = self.waiting.most_patient(entry) if len(self.capacities) > 1 else entry
            if other is entry or not self._settle(other, now):
                blocked.add(group_of(entry))
        if after_one_alone:
            self.dispatch()
        if now >= self._review_at:
            self._review(now)
        self._announce()

    def _all_full(self) -> bool:
        for capacity in self.capacities.values():
            if capacity.load < capacity.limit.value:
                return False
            capacity.limit.was_reached |= bool(self.waiting)
        return True

    def _settle(self, entry: QueueEntry, now: float) -> bool:
        """Gives the entry a permit or refuses it. False if it is to wait on."""
        if not entry.outcome or entry.outcome.done():
            self.leave(entry, entry.hung_up)
            return True
        candidates = self.candidates(entry)
        if place(entry, candidates, now):
            self.waiting.take(entry)
            self._begin(entry)
            entry.outcome.set_result(None)
            return True
        # Until a call ends, nobody knows how far those in Triton have got.
        needed = time_to_answer(entry, candidates, now, entry.queued_at > self._released_at)
        if needed and now + needed > entry.deadline and not entry.committed:
            self.refuse(entry, self.shedding.too_late(entry, needed, 0, 0))
            return True
        return False

    def _review(self, now: float) -> None:
        self._review_at = now + max(REVIEW_EVERY / 2, _REVIEW_PER_ENTRY * len(self.waiting))
        for entry, error in self.shedding.hopeless(now):
            self.refuse(entry, error)

    @property
    def capped(self) -> bool:
        """Under `max_inflight`, other workers free permits too, so `dispatch` must be polled."""
        return any(capacity.cap for capacity in self.capacities.values())

    @property
    def opens_soon(self) -> bool:
        """Whether an entry may get its permit at any moment, with no call having ended."""
        return self.held_back or any(c.draining or c.alone_inside for c in self.capacities.values())

    def shortest_timeout(self, priority: Priority) -> float:
        """Of the recent callers to whom a split batch of this priority should give way."""
        since, ahead = self._clock() - _HURRY_LASTS, self._shortest[: priority + 1]
        return min([timeout for timeout, seen_at in ahead if seen_at > since], default=math.inf)

    def idle_instances(self) -> int:
        if self.waiting:
            return 0
        now, capacities = self._clock(), self.capacities.values()
        serving = [c for c in capacities if c.present and c.healthy and not c.standby_at(now)]
        return sum([max(each.limit.model.instances - each.inflight, 0) for each in serving])

    def paused_for(self, entry: QueueEntry) -> bool:
        """Whether the entry would meet a probe that needs its replica alone."""
        candidates = self.candidates(entry)
        return bool(candidates) and candidates[0].standby is Standby.PAUSED

    def candidates(self, entry: QueueEntry) -> list[ReplicaCapacity]:
        serving = [capacity for capacity in self.capacities.values() if capacity.serves(entry)]
        if len(serving) < 2:
            return serving
        now = self._clock()
        best = min([capacity.standby_at(now) for capacity in serving])
        return [capacity for capacity in serving if capacity.standby_at(now) is best]

    def _announce(self) -> None:
        """Tells the other workers who waits here: for a turn, and under `max_inflight`."""
        if self.fair is not None:
            self.fair.announce(self._clock())
        for capacity in self.capacities.values():
            if capacity.cap:
                first = self._first_for(capacity)
                if first and capacity.has_room(first, self._clock()) and not self.held_back:
                    capacity.cap.announce(first.rank, len(self.waiting))
                else:
                    capacity.cap.announce(0, 0)

    def _first_for(self, capacity: ReplicaCapacity) -> QueueEntry | None:
        now, elsewhere = self._clock(), set[Hashable]()
        while (entry := self.waiting.first(now, elsewhere)) and not capacity.serves(entry):
            elsewhere.add(group_of(entry))
        return entry
