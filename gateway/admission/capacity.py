"""One model's room on one replica."""

from dataclasses import dataclass

from gateway.admission.limit import GENEROUS, Limit
from gateway.admission.max_inflight import SharedCap
from gateway.admission.priority_queue import Ticket


@dataclass(eq=False, slots=True)
class Permit:
    """Lives for as long as Triton has the request, which may be longer than its caller waits."""

    lane: "Lane"
    ticket: Ticket
    granted_at: float
    shared: int | None


@dataclass(eq=False, slots=True)
class Lane:
    address: str
    limit: Limit
    cap: SharedCap | None = None
    present: bool = True  # the replica is up and has the model
    healthy: bool = True
    load: int = 0  # batch items that count against the limit
    sequence_steps: int = 0  # later ones, which do not
    inflight: int = 0
    was_reached: bool = False
    last_granted: float = 0.0

    def serves(self, ticket: Ticket) -> bool:
        allowed = ticket.replicas is None or self.address in ticket.replicas
        return self.present and allowed and (self.healthy or ticket.probe)

    def has_room(self, ticket: Ticket) -> bool:
        # New sequences may be waiting in Triton for the very slot that this step would free.
        if ticket.next_step:
            return self.sequence_steps < self.limit.value + GENEROUS
        if self.load < self.limit.value:
            return True
        self.was_reached = True
        return False

    def grant(self, ticket: Ticket, now: float) -> Permit | None:
        shared = None
        if self.cap:
            starts = self.limit.model.sequence_slots > 0 and not ticket.next_step
            keep_for_steps = starts and self.cap.size > 1
            shared = self.cap.acquire(rank(ticket), reserve=keep_for_steps)
            if shared is None:
                return None
        self._count(ticket, 1)
        self.last_granted = now
        return Permit(self, ticket, now, shared)

    def release(self, permit: Permit) -> None:
        self._count(permit.ticket, -1)
        if self.cap and permit.shared is not None:
            self.cap.release(permit.shared)

    def _count(self, ticket: Ticket, sign: int) -> None:
        self.inflight += sign
        if ticket.next_step:
            self.sequence_steps += sign
        else:
            self.load += sign * ticket.cost


def rank(ticket: Ticket) -> float:
    """A ticket's place among those of all workers: by priority, then by arrival."""
    return ticket.priority * 1e9 + ticket.queued_at
