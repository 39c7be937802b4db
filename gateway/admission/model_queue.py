"""One model's door: a request gets a permit, waits for one, or is refused at once."""

import math
from collections.abc import Callable

from gateway.admission.capacity import Permit, ReplicaCapacity, rank
from gateway.admission.latency import LatencyEstimate
from gateway.admission.priority_queue import Outcome, Queue, QueueEntry
from gateway.context import Priority
from gateway.errors import GatewayError, Overloaded

# An answer that comes just too late has wasted the model's time.
_MARGIN_ON_ARRIVAL = 1.15
_MARGIN_ON_SENDING = 0.01


class ModelQueue:
    def __init__(
        self,
        model: str,
        clock: Callable[[], float],
        max_queued: int,
        max_wait: float = math.inf,
        cpu_wait: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.capacities: dict[str, ReplicaCapacity] = {}
        self.queue = Queue()
        self.max_wait = max_wait
        # A stream needs only its first response in time, long before its permit comes back.
        self._turnover, self._answer = LatencyEstimate(), LatencyEstimate()
        self._model = model
        self._clock = clock
        self._max_queued = max_queued
        self._cpu_wait = cpu_wait

    def serves(self, entry: QueueEntry) -> bool:
        return bool([capacity for capacity in self.capacities.values() if capacity.serves(entry)])

    def screen(self, entry: QueueEntry) -> None:
        """Raises if the ticket would be refused, so that its body need not be read."""
        if self.queue:
            self._refuse_if_hopeless(entry)

    def try_enter(self, entry: QueueEntry) -> Permit | None:
        """A free permit is always given: one slow call must not lock everyone out."""
        now = entry.queued_at = self._clock()
        # Whoever waits has no room, or is bound to a replica that has none; but under a shared
        # cap, room may have come unseen.
        if self.queue and self.capped:
            self.dispatch()
        return self._grant(entry, now, set())

    def wait(self, entry: QueueEntry, outcome: Outcome) -> None:
        if not entry.committed:
            self._refuse_if_hopeless(entry)
        if len(self.queue) >= self._max_queued:
            if victim := self.queue.first_to_shed(entry.priority):
                self.refuse(victim, self._full())
            elif len(self.queue) >= 2 * self._max_queued:
                raise self._full()
        entry.outcome = outcome
        self.queue.add(entry)
        self._announce()

    def leave(self, entry: QueueEntry, hung_up: bool) -> None:
        if entry in self.queue:
            self.queue.remove(entry, gave_up=hung_up)
            self._announce()

    def refuse(self, entry: QueueEntry, error: GatewayError) -> None:
        if entry in self.queue:
            self.queue.remove(entry)
            if entry.outcome and not entry.outcome.done():
                entry.outcome.set_exception(error)

    def waited_too_long(self, entry: QueueEntry) -> None:
        self.refuse(entry, self._over_max_wait(self._expected_wait(entry)))

    def release(self, permit: Permit, answered_after: float | None = None) -> None:
        """`answered_after` is the time to the first response, if the model gave one."""
        if answered_after is not None and self.queue and not permit.entry.probe:
            now = self._clock()
            concurrency = sum(capacity.inflight for capacity in self.capacities.values())
            self._turnover.record(now - permit.granted_at, concurrency, now)
            self._answer.record(answered_after, concurrency, now)
        permit.capacity.release(permit)
        if self.queue:
            self.dispatch()

    def dispatch(self) -> None:
        """Hands out whatever permits are free."""
        now = self._clock()
        needed = self._answer.slow + _MARGIN_ON_SENDING if self._answer.known(now) else 0.0
        granted, doomed, full = [], [], set[ReplicaCapacity]()
        for entry in self.queue:
            if not entry.outcome or entry.outcome.done():
                continue
            if now + needed > entry.deadline > now and not entry.committed:
                doomed.append(entry)
            elif permit := self._grant(entry, now, full):
                entry.outcome.set_result(permit)
                granted.append(entry)
            elif entry.priority is not Priority.URGENT and (
                entry.replicas is None or len(full) == len(self.capacities)
            ):
                break
        for entry in granted:
            self.queue.remove(entry)
        for entry in doomed:
            self.refuse(entry, self._too_late(entry, needed, self._expected_wait(entry)))
        self._announce()

    @property
    def capped(self) -> bool:
        """Other workers free permits unseen, so `dispatch` must be called while any wait."""
        return any(capacity.cap for capacity in self.capacities.values())

    def _grant(self, entry: QueueEntry, now: float, full: set[ReplicaCapacity]) -> Permit | None:
        """`full` gathers the lanes that need not be asked again in this pass."""
        capacities = [capacity for capacity in self.capacities.values() if capacity.serves(entry)]
        if len(capacities) > 1:
            capacities.sort(
                key=lambda capacity: (capacity.load / capacity.limit.value, capacity.last_granted)
            )
        for capacity in capacities:
            if entry.next_step or capacity not in full:
                if capacity.has_room(entry) and (permit := capacity.grant(entry, now)):
                    return permit
                full.add(capacity)
        return None

    def _announce(self) -> None:
        for capacity in self.capacities.values():
            if capacity.cap:
                first = next((entry for entry in self.queue if capacity.serves(entry)), None)
                if first and capacity.has_room(first):
                    capacity.cap.announce(rank(first), len(self.queue))
                else:
                    capacity.cap.announce(0, 0)

    def _expected_wait(self, entry: QueueEntry) -> float:
        """Little's law: what is ahead leaves at the rate of permits over the time each is held."""
        if not self._turnover.known(self._clock()):
            return 0.0
        capacities = [capacity for capacity in self.capacities.values() if capacity.serves(entry)]
        items = sum(max(capacity.limit.value, capacity.load) for capacity in capacities)
        rounds = (self.queue.cost_ahead(entry.priority) + entry.cost) / max(items, 1)
        if caps := [capacity.cap for capacity in capacities if capacity.cap]:
            ahead = self.queue.count_ahead(entry.priority)
            if entry.priority >= Priority.NORMAL and not self.queue.newest_first:
                ahead += max(cap.queued_elsewhere() for cap in caps)
            rounds = max(rounds, (ahead + 1) / sum(cap.size for cap in caps))
        return rounds * self._turnover.usual

    def _refuse_if_hopeless(self, entry: QueueEntry) -> None:
        if len(self.queue) >= self._max_queued and not self.queue.first_to_shed(entry.priority):
            raise self._full()
        if wait := self._expected_wait(entry):
            if wait > self.max_wait:
                raise self._over_max_wait(wait)
            certain = min(wait, self._turnover.horizon)
            needed = (certain + self._answer.slow) * _MARGIN_ON_ARRIVAL + self._cpu_wait()
            if self._clock() + needed > entry.deadline:
                raise self._too_late(entry, needed, wait)

    def _too_late(self, entry: QueueEntry, needed: float, wait: float) -> Overloaded:
        left = max(entry.deadline - self._clock(), 0)
        return Overloaded(
            f'model "{self._model}" is overloaded: an answer would take about '
            f"{needed * 1000:.0f} ms, and the deadline leaves {left * 1000:.0f} ms; "
            "retry later, or allow more with X-Timeout-Ms",
            reason="deadline",
            retry_after=wait,
        )

    def _over_max_wait(self, wait: float) -> Overloaded:
        return Overloaded(
            f'model "{self._model}" is overloaded: the wait is longer than '
            f"{self.max_wait * 1000:.0f} ms (max_queue_ms); retry later",
            reason="queue_time",
            retry_after=wait,
        )

    def _full(self) -> Overloaded:
        return Overloaded(
            f'model "{self._model}" is overloaded: {len(self.queue)} requests are waiting '
            "(limits.max_queued_requests); retry later",
            reason="queue_full",
            retry_after=self._expected_wait(QueueEntry(math.inf)),
        )
