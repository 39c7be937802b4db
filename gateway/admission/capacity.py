"""One model's room on one replica."""

from dataclasses import dataclass

from gateway.admission.limit import GENEROUS, ConcurrencyLimit
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.priority_queue import QueueEntry


@dataclass(eq=False, slots=True)
class Permit:
    """Lives for as long as Triton has the request, which may be longer than its caller waits."""

    capacity: "ReplicaCapacity"
    entry: QueueEntry
    granted_at: float
    shared: int | None


@dataclass(eq=False, slots=True)
class ReplicaCapacity:
    address: str
    limit: ConcurrencyLimit
    cap: MaxInflight | None = None
    present: bool = True  # the replica is up and has the model
    healthy: bool = True
    load: int = 0  # batch items that count against the limit
    sequence_steps: int = 0  # later ones, which do not
    inflight: int = 0
    was_reached: bool = False
    last_granted: float = 0.0

    def serves(self, entry: QueueEntry) -> bool:
        allowed = entry.replicas is None or self.address in entry.replicas
        return self.present and allowed and (self.healthy or entry.probe)

    def has_room(self, entry: QueueEntry) -> bool:
        # New sequences may be waiting in Triton for the very slot that this step would free.
        if entry.next_step:
            return self.sequence_steps < self.limit.value + GENEROUS
        if self.load < self.limit.value:
            return True
        self.was_reached = True
        return False

    def grant(self, entry: QueueEntry, now: float) -> Permit | None:
        shared = None
        if self.cap:
            starts = self.limit.model.sequence_slots > 0 and not entry.next_step
            keep_for_steps = starts and self.cap.size > 1
            shared = self.cap.acquire(rank(entry), reserve=keep_for_steps)
            if shared is None:
                return None
        self._count(entry, 1)
        self.last_granted = now
        return Permit(self, entry, now, shared)

    def release(self, permit: Permit) -> None:
        self._count(permit.entry, -1)
        if self.cap and permit.shared is not None:
            self.cap.release(permit.shared)

    def _count(self, entry: QueueEntry, sign: int) -> None:
        self.inflight += sign
        if entry.next_step:
            self.sequence_steps += sign
        else:
            self.load += sign * entry.cost


def rank(entry: QueueEntry) -> float:
    """A ticket's place among those of all workers: by priority, then by arrival."""
    return entry.priority * 1e9 + entry.queued_at
