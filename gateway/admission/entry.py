"""What admission knows about one attempt to run a request."""

import enum
from dataclasses import dataclass
from typing import Protocol

from gateway.config.settings import Settings


class Priority(enum.IntEnum):
    """A lower number is served first and shed last."""

    URGENT = 0  # probes, and steps of a sequence that has begun
    HIGH = 1
    NORMAL = 2
    LOW = 3


class Outcome(Protocol):
    """The future on which an entry waits. It ends with a permit or with a refusal."""

    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...
    def set_exception(self, exception: BaseException, /) -> None: ...


@dataclass(eq=False, slots=True)
class QueueEntry:
    """Waits for a permit, and then holds it for as long as Triton has the request."""

    settings: Settings  # its request's snapshot, which holds the queue's limits
    deadline: float
    priority: Priority = Priority.NORMAL
    cost: int = 1  # in batch items
    replicas: frozenset[str] | None = None  # the addresses that it may go to; None for any
    committed: bool = False  # part of its request has run, and a refusal would waste that work
    next_step: bool = False  # it continues a sequence that has begun
    probe: bool = False
    piece: bool = False  # of a split batch
    tenant: str = ""  # whose turn it takes
    rows_by_tenant: dict[str, int] | None = None  # who pays, where a merged call has several

    alone: bool = False  # no other request of this worker's may share its batch
    size: int = 0  # of its inputs, in bytes; 0 where that says nothing of its cost
    callers: int = 1

    # What its size says: see size_costs.py.
    weight: float = 1.0  # of each item
    size_class: int = 0  # 0 for all that are cheap
    gives_way: float = 0.0  # seconds that are added to its deadline, for the order alone

    # While it waits.
    queued_at: float = 0.0
    outcome: Outcome | None = None

    # Once it has a permit.
    address: str = ""  # of the replica that the permit is for
    granted_at: float = 0.0
    position: int = 0  # this worker's batch items inside that replica then, with its own
    beside: int = 0  # those of the gateway's other workers
    stretch: float = 1.0  # how much longer the weights there should make it take
    streaming: bool = False  # it is a stream, and has begun to respond
    answered_after: float | None = None  # seconds from the permit to the first response
    responded_again: bool = False
    load_found: float = 0.0  # those of all workers, with its own
    items_ended: float = 0.0  # on that replica, up to then
    charged: float = 0.0  # the estimate of `seconds` that its tenant has paid

    # Once it has given the permit back.
    seconds: float = 0.0  # of the model's time

    @property
    def work(self) -> float:
        """Its batch items, each by its weight."""
        return self.cost * self.weight

    @property
    def hung_up(self) -> bool:
        """Whether its caller has closed the connection."""
        return False

    @property
    def rank(self) -> float:
        """Its place among the entries of all workers: by priority, then by half its time.

        Workers take no turns, so a patient entry must come to the front well before its deadline.
        """
        return self.priority * 1e9 + (self.queued_at + self.deadline) / 2
