"""One call to Triton that carries several callers' requests."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from gateway.admission.budget import ByteBudget
from gateway.context import RequestContext
from gateway.errors import GatewayError, HungUp
from gateway.tensors.merged import joined_inputs
from gateway.tensors.tensor import Reply, Request

_UNCOUNTED = ByteBudget()  # each member's own claim covers its bytes


@dataclass(eq=False, slots=True)
class Member:
    context: RequestContext
    request: Request
    # None tells it to go by itself. It is cancelled if the caller leaves or the deadline passes.
    outcome: asyncio.Future[Reply | None]
    call: "MergedCall | None" = None  # the latest that it was part of

    def fail(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def answer(self, reply: Reply | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(reply)


class MergedCall(RequestContext):
    """To the router and the model's queue, it is one request with its earliest member's deadline.

    That deadline only decides its turn. It has no timer, so nothing ends the call for the others.
    """

    def __init__(self, members: list[Member], filling: Sequence[Request] = ()) -> None:
        """The rows of `filling` follow the members', and belong to nobody."""
        first, request = members[0].context, members[0].request
        super().__init__(first.id, first.settings, _UNCOUNTED)
        self.priority, self.version, self.model_name = (
            first.priority,
            first.version,
            first.model_name,
        )
        self.tenant, self.access = first.tenant, first.access
        if first.settings.tenants:
            self.rows_by_tenant = _rows_by_tenant(members)
        self.deadline = min([member.context.deadline for member in members])
        self.timeout = min([member.context.timeout for member in members])
        self.members, self.callers, self._filling = members, len(members), filling
        self.filled, self.in_triton = bool(filling), False
        self.waiter = asyncio.current_task()  # None once the call has ended
        rows = sum([m.request.rows for m in members]) + sum([part.rows for part in filling])
        self.request = Request([], request.outputs, request.parameters, request.id, rows)
        self.parts: list[Request] = []  # whose rows the call holds, in order
        for member in members:
            member.call = self

    def enter(self, stage: str) -> None:
        """The tensors are joined once there is a permit, without the members that have left."""
        self.in_triton = stage == "triton"
        self.members = [each for each in self.members if not each.outcome.done()] or self.members
        if self.in_triton:
            request = self.request
            self.parts = [*[member.request for member in self.members], *self._filling]
            request.rows, self.callers = sum([part.rows for part in self.parts]), len(self.members)
            if self.rows_by_tenant or self._filling:
                self.rows_by_tenant = _rows_by_tenant(self.members)
            request.inputs = joined_inputs(self.parts, request.rows)
            request.size = sum([tensor.size for tensor in request.inputs])
        elif not self.parts:
            return  # its members have been waiting since before it was made
        entered = stage, monotonic()
        for member in self.members:
            member.context.stages.append(entered)
            member.context.sent |= self.in_triton

    def check(self) -> None:
        if self._abandoned():
            raise HungUp()

    def leave_queue_if_abandoned(self, why: GatewayError | None) -> None:
        """A member has left, for this reason.

        Several may leave at once. A second cancel would end the task, which may serve others too.
        """
        if self.waiter and not (self.in_triton or self.interruption) and self._abandoned():
            self.interruption = why or HungUp()
            self.waiter.cancel()

    def _abandoned(self) -> bool:
        return all(member.outcome.done() for member in self.members)


def _rows_by_tenant(members: list[Member]) -> dict[str, int]:
    rows: dict[str, int] = {}
    for member in members:
        tenant = member.context.tenant.name
        rows[tenant] = rows.get(tenant, 0) + member.request.rows
    return rows
