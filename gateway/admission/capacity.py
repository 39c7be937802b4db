"""How much of one model's work one replica has, and whether it can take more."""

import enum
from dataclasses import dataclass

from gateway.admission.ejection import Ejection
from gateway.admission.entry import QueueEntry
from gateway.admission.limit import DEFAULT_LIMIT, ConcurrencyLimit
from gateway.admission.max_inflight import MaxInflight


class Standby(enum.IntEnum):
    """Requests go to the replicas with the lowest value. The others stand by."""

    NO = 0
    COLD = 1  # its first probe has not ended, so its first inference may be slow
    PAUSED = 2  # a probe needs it alone; if no other replica is better, callers wait a moment
    EJECTED = 3


@dataclass(eq=False, slots=True)
class ReplicaCapacity:
    address: str
    limit: ConcurrencyLimit
    ejection: Ejection
    cap: MaxInflight | None = None  # where `max_inflight` is set; all versions share it
    present: bool = True  # the replica is up and has the model
    healthy: bool = True
    standby: Standby = Standby.NO  # as health has it
    load: int = 0  # batch items that count against the limit
    sequence_steps: int = 0  # later steps of sequences, which do not count against it
    inflight: int = 0
    was_reached: bool = False  # the limit has held something back since it was last adapted
    last_granted: float = 0.0

    def serves(self, entry: QueueEntry) -> bool:
        allowed = entry.replicas is None or self.address in entry.replicas
        return self.present and allowed and (self.healthy or entry.probe)

    def standby_at(self, now: float) -> Standby:
        return Standby.EJECTED if now < self.ejection.until else self.standby

    def has_room(self, entry: QueueEntry) -> bool:
        if entry.probe:  # it must get past slow requests, to show that they are only slow
            return True
        # New sequences may be waiting in Triton for the very slot that this step would free.
        if entry.next_step:
            return self.sequence_steps < self.limit.value + DEFAULT_LIMIT
        if self.load < self.limit.value:
            return True
        self.was_reached = True
        return False

    def grant(self, entry: QueueEntry, now: float) -> bool:
        """Gives the entry a permit, unless `max_inflight` has none left for it."""
        if self.cap:
            starts = self.limit.model.sequence_slots > 0 and not entry.next_step
            keep_one_for_steps = starts and self.cap.size > 1
            if not self.cap.acquire(entry, entry.rank, reserve=keep_one_for_steps):
                return False
        self._count(entry, 1)
        self.last_granted = entry.granted_at = now
        entry.address = self.address
        return True

    def release(self, entry: QueueEntry) -> None:
        self._count(entry, -1)
        if self.cap:
            self.cap.release(entry)

    def _count(self, entry: QueueEntry, sign: int) -> None:
        self.inflight += sign
        if entry.next_step:
            self.sequence_steps += sign
        else:
            self.load += sign * entry.cost
