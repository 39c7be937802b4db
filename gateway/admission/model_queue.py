"""One model's door: a request gets a permit, waits for one, or is refused at once."""

import math
from collections.abc import Callable

from gateway.admission.capacity import Lane, Permit, rank
from gateway.admission.latency import Pace
from gateway.admission.priority_queue import Outcome, Queue, Ticket
from gateway.context import Priority
from gateway.errors import GatewayError, Overloaded

# An answer that comes just too late has wasted the model's time.
_MARGIN_ON_ARRIVAL = 1.15
_MARGIN_ON_SENDING = 0.01


class Gate:
    def __init__(
        self,
        model: str,
        clock: Callable[[], float],
        max_queued: int,
        max_wait: float = math.inf,
        cpu_wait: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.lanes: dict[str, Lane] = {}
        self.queue = Queue()
        self.max_wait = max_wait
        # A stream needs only its first response in time, long before its permit comes back.
        self._turnover, self._answer = Pace(), Pace()
        self._model = model
        self._clock = clock
        self._max_queued = max_queued
        self._cpu_wait = cpu_wait

    def serves(self, ticket: Ticket) -> bool:
        return bool([lane for lane in self.lanes.values() if lane.serves(ticket)])

    def screen(self, ticket: Ticket) -> None:
        """Raises if the ticket would be refused, so that its body need not be read."""
        if self.queue:
            self._refuse_if_hopeless(ticket)

    def try_enter(self, ticket: Ticket) -> Permit | None:
        """A free permit is always given: one slow call must not lock everyone out."""
        now = ticket.queued_at = self._clock()
        # Whoever waits has no room, or is bound to a replica that has none; but under a shared
        # cap, room may have come unseen.
        if self.queue and self.capped:
            self.dispatch()
        return self._grant(ticket, now, set())

    def wait(self, ticket: Ticket, outcome: Outcome) -> None:
        if not ticket.committed:
            self._refuse_if_hopeless(ticket)
        if len(self.queue) >= self._max_queued:
            if victim := self.queue.first_to_shed(ticket.priority):
                self.refuse(victim, self._full())
            elif len(self.queue) >= 2 * self._max_queued:
                raise self._full()
        ticket.outcome = outcome
        self.queue.add(ticket)
        self._announce()

    def leave(self, ticket: Ticket, hung_up: bool) -> None:
        if ticket in self.queue:
            self.queue.remove(ticket, gave_up=hung_up)
            self._announce()

    def refuse(self, ticket: Ticket, error: GatewayError) -> None:
        if ticket in self.queue:
            self.queue.remove(ticket)
            if ticket.outcome and not ticket.outcome.done():
                ticket.outcome.set_exception(error)

    def waited_too_long(self, ticket: Ticket) -> None:
        self.refuse(ticket, self._over_max_wait(self._expected_wait(ticket)))

    def release(self, permit: Permit, answered_after: float | None = None) -> None:
        """`answered_after` is the time to the first response, if the model gave one."""
        if answered_after is not None and self.queue and not permit.ticket.probe:
            now = self._clock()
            concurrency = sum(lane.inflight for lane in self.lanes.values())
            self._turnover.record(now - permit.granted_at, concurrency, now)
            self._answer.record(answered_after, concurrency, now)
        permit.lane.release(permit)
        if self.queue:
            self.dispatch()

    def dispatch(self) -> None:
        """Hands out whatever permits are free."""
        now = self._clock()
        needed = self._answer.slow + _MARGIN_ON_SENDING if self._answer.known(now) else 0.0
        granted, doomed, full = [], [], set[Lane]()
        for ticket in self.queue:
            if not ticket.outcome or ticket.outcome.done():
                continue
            if now + needed > ticket.deadline > now and not ticket.committed:
                doomed.append(ticket)
            elif permit := self._grant(ticket, now, full):
                ticket.outcome.set_result(permit)
                granted.append(ticket)
            elif ticket.priority is not Priority.URGENT and (
                ticket.replicas is None or len(full) == len(self.lanes)
            ):
                break
        for ticket in granted:
            self.queue.remove(ticket)
        for ticket in doomed:
            self.refuse(ticket, self._too_late(ticket, needed, self._expected_wait(ticket)))
        self._announce()

    @property
    def capped(self) -> bool:
        """Other workers free permits unseen, so `dispatch` must be called while any wait."""
        return any(lane.cap for lane in self.lanes.values())

    def _grant(self, ticket: Ticket, now: float, full: set[Lane]) -> Permit | None:
        """`full` gathers the lanes that need not be asked again in this pass."""
        lanes = [lane for lane in self.lanes.values() if lane.serves(ticket)]
        if len(lanes) > 1:
            lanes.sort(key=lambda lane: (lane.load / lane.limit.value, lane.last_granted))
        for lane in lanes:
            if ticket.next_step or lane not in full:
                if lane.has_room(ticket) and (permit := lane.grant(ticket, now)):
                    return permit
                full.add(lane)
        return None

    def _announce(self) -> None:
        for lane in self.lanes.values():
            if lane.cap:
                first = next((ticket for ticket in self.queue if lane.serves(ticket)), None)
                if first and lane.has_room(first):
                    lane.cap.announce(rank(first), len(self.queue))
                else:
                    lane.cap.announce(0, 0)

    def _expected_wait(self, ticket: Ticket) -> float:
        """Little's law: what is ahead leaves at the rate of permits over the time each is held."""
        if not self._turnover.known(self._clock()):
            return 0.0
        lanes = [lane for lane in self.lanes.values() if lane.serves(ticket)]
        items = sum(max(lane.limit.value, lane.load) for lane in lanes)
        rounds = (self.queue.cost_ahead(ticket.priority) + ticket.cost) / max(items, 1)
        if caps := [lane.cap for lane in lanes if lane.cap]:
            ahead = self.queue.count_ahead(ticket.priority)
            if ticket.priority >= Priority.NORMAL and not self.queue.newest_first:
                ahead += max(cap.queued_elsewhere() for cap in caps)
            rounds = max(rounds, (ahead + 1) / sum(cap.size for cap in caps))
        return rounds * self._turnover.usual

    def _refuse_if_hopeless(self, ticket: Ticket) -> None:
        if len(self.queue) >= self._max_queued and not self.queue.first_to_shed(ticket.priority):
            raise self._full()
        if wait := self._expected_wait(ticket):
            if wait > self.max_wait:
                raise self._over_max_wait(wait)
            certain = min(wait, self._turnover.horizon)
            needed = (certain + self._answer.slow) * _MARGIN_ON_ARRIVAL + self._cpu_wait()
            if self._clock() + needed > ticket.deadline:
                raise self._too_late(ticket, needed, wait)

    def _too_late(self, ticket: Ticket, needed: float, wait: float) -> Overloaded:
        left = max(ticket.deadline - self._clock(), 0)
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
            retry_after=self._expected_wait(Ticket(math.inf)),
        )
