"""What a scheduler takes, and what it gives: each job ends in a permit or a refusal."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.admission.budget import ByteClaim
from gateway.admission.priority import Priority
from gateway.admission.replies import ReplyForecast
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.tensors.model import Model


@dataclass(eq=False, slots=True)
class Job:
    """A request, a piece of one, or a probe. Once it is submitted, only the scheduler writes it."""

    settings: Settings  # its request's snapshot, which holds the queue's limits
    model: Model
    deadline: float
    priority: Priority = Priority.NORMAL
    tenant: str = ""  # whose turn it takes
    rows: int = 1
    size: int = 0  # of its inputs, in bytes
    merge_key: Hashable = None  # jobs with an equal key may share a call
    forecast: ReplyForecast | None = None  # of its reply's size
    claim: ByteClaim | None = None  # its request's, for which a large reply's room is taken
    replicas: frozenset[str] | None = None  # the addresses that it may go to; None for any
    committed: bool = False  # part of its request has run, and a refusal would waste that work
    next_step: bool = False  # it continues a sequence that has begun
    probe: bool = False
    shadow: bool = False  # a rollout's copy of a request; nobody waits or pays for it
    piece: bool = False  # of a split batch
    alone: bool = False  # no other call of this worker's may share its batch

    # The scheduler's notes.
    queued_at: float = field(default=0.0, init=False)
    cost: int = field(default=1, init=False)  # the batch items of the call that it would lead
    weight: float = field(default=1.0, init=False)  # of each item; see size_costs.py
    work: float = field(default=1.0, init=False)  # the weighted items that it adds to the queue
    size_class: int = field(default=0, init=False)  # 0 for all that are cheap
    long: bool = field(default=False, init=False)  # many cheap jobs would fit into its time
    gives_way: float = field(default=0.0, init=False)  # seconds; for the order alone
    group: Hashable = field(default=None, init=False)  # set while it is in the queue

    @property
    def needs_room(self) -> bool:
        """New sequences may hold the room while they wait for a step's slot, so that needs none."""
        return self.forecast is not None and self.forecast.needs_room and not self.next_step

    def reserve_room(self, now: float) -> ByteClaim | None:
        return self.forecast.reserve(self.claim, now) if self.forecast and self.claim else None

    @property
    def rank(self) -> float:
        """Its place among the jobs of all workers: by priority, then by half its time.

        Workers take no turns, so a patient job must come to the front well before its deadline.
        """
        return self.priority * 1e9 + (self.queued_at + self.deadline) / 2


@dataclass(eq=False, slots=True)
class Permit:
    """The right to make one call to one replica. `Scheduler.release` frees all that it holds."""

    lead: Job  # whose turn it was
    jobs: list[Job]  # all that share the call
    address: str
    granted_at: float
    cost: int  # in batch items
    room: ByteClaim | None = None  # for a large reply, until that has come

    position: int = 0  # this worker's batch items inside that replica then, with its own
    beside: int = 0  # those of the gateway's other workers
    stretch: float = 1.0  # how much longer the weights there should make it take
    load_found: float = 0.0  # the items of all workers, with its own
    items_ended: float = 0.0  # on that replica, up to then
    first_in_line: bool = False  # all of this worker's other calls there had begun to respond
    charged: float = 0.0  # the estimate of `seconds` that its tenants have paid

    # Its holder writes these two.
    answered_after: float | None = None  # seconds from the permit to the first response
    responded_again: bool = False

    streaming: bool = False  # it is a stream, and has begun to respond
    released_at: float = 0.0
    seconds: float = 0.0  # of the model's time, once it is released
    ran: float = 0.0  # the seconds of its whole batch, without its waits

    @property
    def work(self) -> float:
        return self.cost * self.lead.weight

    def rows_by_tenant(self) -> dict[str, int]:
        rows: dict[str, int] = {}
        for job in self.jobs:
            rows[job.tenant] = rows.get(job.tenant, 0) + job.rows
        return rows

    def free_room(self) -> None:
        if self.room:
            self.room.release()
            self.room = None


class Refusal(NamedTuple):
    job: Job
    error: GatewayError


Decision = Permit | Refusal
