"""The queue of one version of a model: an entry gets a permit, waits, or is refused. No I/O."""

import math
from collections.abc import Callable, Hashable

from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.entry import Outcome, Priority, QueueEntry
from gateway.admission.latency import LatencyEstimate
from gateway.admission.priority_queue import PriorityQueue, group_of
from gateway.errors import GatewayError, Overloaded

# An answer that comes just too late wastes the model's time, so estimates get a margin.
_MARGIN_ON_ARRIVAL = 1.15  # a factor
_MARGIN_ON_SENDING = 0.01  # seconds


class ModelQueue:
    def __init__(
        self, model: str, clock: Callable[[], float], cpu_wait: Callable[[], float] = lambda: 0.0
    ) -> None:
        self.capacities: dict[str, ReplicaCapacity] = {}  # by the replica's address
        self.waiting = PriorityQueue()
        # These differ for a stream, which answers long before it gives its permit back.
        self._permit_time, self._answer_time = LatencyEstimate(), LatencyEstimate()
        self.model = model
        self._clock = clock
        self._cpu_wait = cpu_wait

    def serves(self, entry: QueueEntry) -> bool:
        """Whether any replica could take this entry, now or after a wait."""
        return bool(self._candidates(entry))

    def try_enter(self, entry: QueueEntry) -> bool:
        """Grants a free permit whatever the estimates say: one slow call must lock nobody out."""
        now = entry.queued_at = self._clock()
        # A free permit is normally one that no waiting entry can use. Under `max_inflight`,
        # though, another worker may have freed one unnoticed, and those who wait come first.
        if self.waiting and self.capped:
            self.dispatch()
        return self._grant(entry, now, set())

    def wait(self, entry: QueueEntry, outcome: Outcome) -> None:
        """Queues the entry, or raises if it is refused."""
        if not entry.committed:
            self.refuse_if_hopeless(entry)
        max_queued = entry.settings.limits.max_queued_requests
        if len(self.waiting) >= max_queued:
            if shed := self.waiting.first_to_shed(entry.priority):
                self.refuse(shed, self._full(entry))
            elif len(self.waiting) >= 2 * max_queued:  # only committed entries get this far
                raise self._full(entry)
        entry.outcome = outcome
        self.waiting.add(entry)
        self._announce()

    def leave(self, entry: QueueEntry, hung_up: bool) -> None:
        if entry in self.waiting:
            self.waiting.remove(entry, gave_up=hung_up)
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
        self.refuse(entry, self._over_max_wait(entry, self._expected_wait(entry)))

    def release(self, entry: QueueEntry, answered_after: float | None = None) -> None:
        """Takes a permit back. `answered_after` is the time to the first response, if any came."""
        if answered_after is not None and self.waiting and not entry.probe:
            now = self._clock()
            concurrency = sum(capacity.inflight for capacity in self.capacities.values())
            self._permit_time.record(now - entry.granted_at, concurrency, now)
            self._answer_time.record(answered_after, concurrency, now)
        self.capacities[entry.address].release(entry)
        if self.waiting:
            self.dispatch()

    def dispatch(self) -> None:
        """Hands out the free permits, and refuses the entries whose turn has come too late."""
        now, answer_time = self._clock(), self._answer_time
        needed = answer_time.slow + _MARGIN_ON_SENDING if answer_time.known(now) else 0.0
        granted, too_late = [], []
        full, blocked = set[ReplicaCapacity](), set[Hashable]()
        for entry in self.waiting.in_order(blocked):
            if not entry.outcome or entry.outcome.done():
                continue
            if now + needed > entry.deadline > now and not entry.committed:
                too_late.append(entry)
            elif self._grant(entry, now, full):
                entry.outcome.set_result(None)
                granted.append(entry)
            else:
                blocked.add(group_of(entry))
        for entry in granted:
            self.waiting.remove(entry)
        for entry in too_late:
            self.refuse(entry, self._too_late(entry, needed, self._expected_wait(entry)))
        self._announce()

    @property
    def capped(self) -> bool:
        """Under `max_inflight`, other workers free permits too, so `dispatch` must be polled."""
        return any(capacity.cap for capacity in self.capacities.values())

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

    def _grant(self, entry: QueueEntry, now: float, full: set[ReplicaCapacity]) -> bool:
        """Tries the least loaded replica first. `full` collects those that had no room."""
        candidates = self._candidates(entry)
        if len(candidates) > 1:
            candidates.sort(key=lambda each: (each.load / each.limit.value, each.last_granted))
        for capacity in candidates:
            if entry.next_step or entry.probe or capacity not in full:
                if capacity.has_room(entry) and capacity.grant(entry, now):
                    return True
                full.add(capacity)
        return False

    def _announce(self) -> None:
        """Tells the other workers what waits here for a permit of `max_inflight`."""
        for capacity in self.capacities.values():
            if capacity.cap:
                first = self._first_for(capacity)
                if first and capacity.has_room(first):
                    capacity.cap.announce(first.rank, len(self.waiting))
                else:
                    capacity.cap.announce(0, 0)

    def _first_for(self, capacity: ReplicaCapacity) -> QueueEntry | None:
        elsewhere = set[Hashable]()
        for entry in self.waiting.in_order(elsewhere):
            if capacity.serves(entry):
                return entry
            elsewhere.add(group_of(entry))
        return None

    def _expected_wait(self, entry: QueueEntry) -> float:
        """By Little's law: each permit serves one entry in the time for which a permit is held."""
        if not self._permit_time.known(self._clock()):
            return 0.0
        candidates = self._candidates(entry)
        items = sum(max(capacity.limit.value, capacity.load) for capacity in candidates)
        rounds = (self.waiting.cost_ahead(entry.priority) + entry.cost) / max(items, 1)
        if caps := [capacity.cap for capacity in candidates if capacity.cap]:
            ahead = self.waiting.count_ahead(entry.priority)
            if entry.priority >= Priority.NORMAL and not self.waiting.newest_first:
                ahead += max(cap.queued_elsewhere() for cap in caps)
            rounds = max(rounds, (ahead + 1) / sum(cap.size for cap in caps))
        return rounds * self._permit_time.usual

    def refuse_if_hopeless(self, entry: QueueEntry) -> None:
        """Raises if the queue is full, or if waiting in it would take the entry too long."""
        is_full = len(self.waiting) >= entry.settings.limits.max_queued_requests
        if is_full and not self.waiting.first_to_shed(entry.priority):
            raise self._full(entry)
        if wait := self._expected_wait(entry):
            if wait > self.max_wait(entry):
                raise self._over_max_wait(entry, wait)
            certain = min(wait, self._permit_time.horizon)
            needed = (certain + self._answer_time.slow) * _MARGIN_ON_ARRIVAL + self._cpu_wait()
            if self._clock() + needed > entry.deadline:
                raise self._too_late(entry, needed, wait)

    def _too_late(self, entry: QueueEntry, needed: float, wait: float) -> Overloaded:
        left = max(entry.deadline - self._clock(), 0)
        return Overloaded(
            f'model "{self.model}" is overloaded: an answer would take about '
            f"{needed * 1000:.0f} ms, and the deadline leaves {left * 1000:.0f} ms; "
            "retry later, or allow more with X-Timeout-Ms",
            reason="deadline",
            retry_after=wait,
        )

    def _over_max_wait(self, entry: QueueEntry, wait: float) -> Overloaded:
        return Overloaded(
            f'model "{self.model}" is overloaded: the wait is longer than '
            f"{self.max_wait(entry) * 1000:.0f} ms (max_queue_ms); retry later",
            reason="queue_time",
            retry_after=wait,
        )

    def _full(self, entry: QueueEntry) -> Overloaded:
        return Overloaded(
            f'model "{self.model}" is overloaded: {len(self.waiting)} requests are waiting '
            "(limits.max_queued_requests); retry later",
            reason="queue_full",
            retry_after=self._expected_wait(QueueEntry(entry.settings, math.inf)),
        )
