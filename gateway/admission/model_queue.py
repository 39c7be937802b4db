"""The queue of one version of a model: an entry gets a permit, waits, or is refused. No I/O."""

import math
from collections.abc import Callable, Hashable

from gateway.admission import refusals
from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.engine_limit import EngineLimit
from gateway.admission.entry import Outcome, Priority, QueueEntry
from gateway.admission.fair_queue import FairQueue
from gateway.admission.forecast import Forecast, forecast
from gateway.admission.model_time import ModelTime
from gateway.admission.placement import place, time_to_answer
from gateway.admission.priority_queue import PriorityQueue, group_of
from gateway.admission.shares import Shares
from gateway.errors import GatewayError, Overloaded
from gateway.runtime.shared_numbers import LocalNumbers, Numbers

REVIEW_EVERY = 0.05  # seconds; the owner calls `dispatch` at least so often while entries wait
TURNS_EVERY = 0.005  # and so often while `held_back`, as another worker may pass the turn on
_REVIEW_PER_ENTRY = 0.00004  # a longer queue is reviewed less often, so the cost stays the same
_FORECAST_LASTS = 0.02
_MARGIN_ON_ARRIVAL = 1.15  # so that an entry that was let in is seldom refused later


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
        self._cpu_wait = cpu_wait
        self._forecasts: dict[Hashable, Forecast] = {}  # by the replicas that they are for
        self._forecast_at = self._review_at = self._released_at = 0.0

    def share_among_tenants(self, model_key: str) -> None:
        if self.fair is None:
            self.fair = FairQueue(Shares(self._numbers, model_key), self._clock)
            for entry in sorted(self.waiting, key=lambda each: each.queued_at):
                self.fair.add(entry)
            self.waiting = self.fair

    def serves(self, entry: QueueEntry) -> bool:
        """Whether any replica could take this entry, now or after a wait."""
        return bool(self._candidates(entry))

    def try_enter(self, entry: QueueEntry) -> bool:
        """Grants a free permit, if there is one that would do the entry any good."""
        now = entry.queued_at = self._clock()
        # A free permit is normally one that no waiting entry can use. Under `max_inflight`,
        # though, another worker may have freed one unnoticed, and those who wait come first.
        if self.waiting and (self.held_back or self.capped):
            self.dispatch()
        if self.fair is not None and self._gives_way(entry, now):
            self.held_back = True
            return False
        if granted := place(entry, self._candidates(entry), now, arriving=True):
            self._begin(entry)
        return granted

    def _gives_way(self, entry: QueueEntry, now: float) -> bool:
        """Whether it is the turn of a tenant that waits in another worker."""
        if self.fair is None or entry.priority is Priority.URGENT:
            return False
        ahead = self.fair.shares.is_ahead_of_other_workers(self.fair.arrive(entry), now)
        return ahead and all(each.is_contended() for each in self._candidates(entry))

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
            self.refuse_if_hopeless(entry)
        max_queued = entry.settings.limits.max_queued_requests
        if len(self.waiting) >= max_queued:
            if shed := self.waiting.first_to_shed(entry):
                self.refuse(shed, self._full(entry))
            elif len(self.waiting) >= 2 * max_queued:  # only committed entries get this far
                raise self._full(entry)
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

    def max_wait(self, entry: QueueEntry) -> float:
        settings = entry.settings
        limit_ms = settings.for_model(self.model).max_queue_ms or settings.max_queue_ms
        return limit_ms / 1000 if limit_ms else math.inf

    def waited_too_long(self, entry: QueueEntry) -> None:
        wait = self.forecast(entry).wait(*self.ahead_of(entry))
        self.refuse(entry, refusals.over_max_wait(self.model, self.max_wait(entry), wait))

    def release(self, entry: QueueEntry, answered_after: float | None = None) -> None:
        """Takes a permit back. `answered_after` is the time to the first response, if any came."""
        capacity, backlog = self.capacities[entry.address], bool(self.waiting)
        now = self._released_at = self._clock()
        if answered_after is not None and not entry.probe:
            capacity.record(entry, answered_after, backlog, now)
        if capacity.model_time and not entry.probe:
            limit = capacity.limit
            is_engine = limit.side_by_side and limit.model.decoupled
            entry.seconds = capacity.model_time.end(entry, limit.model, is_engine, now)
            if is_engine and capacity.engine:
                entry.seconds = max(entry.seconds - capacity.engine.waited(entry), 0.0)
            if self.fair is not None:
                self.fair.correct(entry)
        capacity.release(entry)
        if backlog:
            self.dispatch()

    def dispatch(self) -> None:
        """Hands out the free permits, and refuses the entries that can no longer be in time."""
        now, blocked, self.held_back = self._clock(), set[Hashable](), False
        while entry := self.waiting.first(now, blocked):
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
        candidates = self._candidates(entry)
        if place(entry, candidates, now):
            self.waiting.take(entry)
            self._begin(entry)
            entry.outcome.set_result(None)
            return True
        # Until a call ends, nobody knows how far those in Triton have got.
        needed = time_to_answer(entry, candidates, now, entry.queued_at > self._released_at)
        if needed and now + needed > entry.deadline and not entry.committed:
            self.refuse(entry, self._too_late(entry, needed, 0, 0))
            return True
        return False

    def _review(self, now: float) -> None:
        """Refuses the entries that were let in on no estimate, or on one that no longer holds."""
        self._review_at = now + max(REVIEW_EVERY / 2, _REVIEW_PER_ENTRY * len(self.waiting))
        ahead: dict[Hashable, tuple[int, int]] = {}  # entries and items, by their replicas
        longest: dict[Hashable, tuple[Forecast, float]] = {}  # spares most entries the full check
        hopeless = []
        for entry in self.waiting:
            entries, items = ahead.get(entry.replicas, (0, 0))
            if (kind := (entry.replicas, entry.cost)) not in longest:
                patient = QueueEntry(entry.settings, math.inf, cost=entry.cost)
                answer = time_to_answer(patient, self._candidates(entry), now, at_best=False)
                longest[kind] = self.forecast(entry), answer
            expected, answer = longest[kind]
            at_risk = now + expected.certain_wait(entries, items) + answer > entry.deadline > now
            if at_risk and not entry.committed:
                needed = self._needed(entry, entries, items, now)
                if now + needed > entry.deadline:
                    hopeless.append((entry, self._too_late(entry, needed, entries, items)))
                    continue
            ahead[entry.replicas] = entries + 1, items + entry.cost
        for entry, error in hopeless:
            self.refuse(entry, error)

    @property
    def capped(self) -> bool:
        """Under `max_inflight`, other workers free permits too, so `dispatch` must be polled."""
        return any(capacity.cap for capacity in self.capacities.values())

    def idle_instances(self) -> int:
        if self.waiting:
            return 0
        now, capacities = self._clock(), self.capacities.values()
        serving = [c for c in capacities if c.present and c.healthy and not c.standby_at(now)]
        return sum([max(each.limit.model.instances - each.inflight, 0) for each in serving])

    def paused_for(self, entry: QueueEntry) -> bool:
        """Whether the entry would meet a probe that needs its replica alone."""
        candidates = self._candidates(entry)
        return bool(candidates) and candidates[0].standby is Standby.PAUSED

    def _candidates(self, entry: QueueEntry) -> list[ReplicaCapacity]:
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
                if first and capacity.has_room(first) and not self.held_back:
                    capacity.cap.announce(first.rank, len(self.waiting))
                else:
                    capacity.cap.announce(0, 0)

    def _first_for(self, capacity: ReplicaCapacity) -> QueueEntry | None:
        now, elsewhere = self._clock(), set[Hashable]()
        while (entry := self.waiting.first(now, elsewhere)) and not capacity.serves(entry):
            elsewhere.add(group_of(entry))
        return entry

    def forecast(self, entry: QueueEntry, entries: int = 0) -> Forecast:
        """For the replicas that the entry may go to, and for `entries` besides those that wait."""
        now = self._clock()
        if entries:
            return forecast(self._candidates(entry), len(self.waiting) + entries, now)
        if now - self._forecast_at > _FORECAST_LASTS:
            self._forecasts, self._forecast_at = {}, now
        if entry.replicas not in self._forecasts:
            self._forecasts[entry.replicas] = self.forecast(entry, 1)
        return self._forecasts[entry.replicas]

    def ahead_of(self, entry: QueueEntry) -> tuple[float, float]:
        """The entries and the batch items that would be served before a new one."""
        entries, items = self.waiting.ahead_of(entry)
        # Other workers do not say what their deadlines are, so they are taken to be like ours.
        if self.capped and entries and entry.priority >= Priority.NORMAL:
            caps = [capacity.cap for capacity in self.capacities.values() if capacity.cap]
            entries *= 1 + max(cap.queued_elsewhere() for cap in caps) / len(self.waiting)
        return entries, items

    def refuse_if_hopeless(self, entry: QueueEntry) -> None:
        """Raises if the queue is full, or if waiting in it would take the entry too long."""
        is_full = len(self.waiting) >= entry.settings.limits.max_queued_requests
        if is_full and not self.waiting.first_to_shed(entry):
            raise self._full(entry)
        now = self._clock()
        entry.queued_at = entry.queued_at or now
        if not (expected := self.forecast(entry)).measured:
            return
        # Most entries have time for the whole queue, and need no closer look.
        longest = expected.wait(0, self.waiting.cost + entry.cost) + self._cpu_wait()
        for capacity in self.capacities.values():
            longest += capacity.latency.bound
        has_time = 2 * longest < min(entry.deadline - now, self.max_wait(entry))
        if has_time and not expected.per_entry:
            return
        entries, items = self.ahead_of(entry)
        if (wait := expected.wait(entries + 1, items + entry.cost)) > self.max_wait(entry):
            raise refusals.over_max_wait(self.model, self.max_wait(entry), wait)
        needed = self._needed(entry, entries, items, now)
        needed = needed * (_MARGIN_ON_ARRIVAL if entries else 1) + self._cpu_wait()
        if now + needed > entry.deadline:
            raise self._too_late(entry, needed, entries, items)

    def _needed(self, entry: QueueEntry, entries: float, items: float, now: float) -> float:
        """The seconds until the entry is answered, behind so many others."""
        wait = self.forecast(entry).certain_wait(entries, items)
        return wait + time_to_answer(entry, self._candidates(entry), now, at_best=not entries)

    def _too_late(
        self, entry: QueueEntry, needed: float, entries: float, items: float
    ) -> Overloaded:
        expected, left = self.forecast(entry), entry.deadline - self._clock()
        wait, certain = expected.wait(entries, items), expected.certain_wait(entries, items)
        fit = expected.entries_within(left - (needed - certain), entry.cost)
        return refusals.too_late(self.model, needed - certain + wait, left, wait, entries, fit)

    def _full(self, entry: QueueEntry) -> Overloaded:
        everything = self.ahead_of(QueueEntry(entry.settings, math.inf, tenant=entry.tenant))
        wait = self.forecast(entry).wait(*everything)
        return refusals.queue_full(self.model, len(self.waiting), wait)
