"""One attempt to run a request on a replica. A retry is a new attempt."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from gateway.admission.entry import QueueEntry
from gateway.context import RequestContext
from gateway.errors import GatewayError, HungUp, Overloaded, Unavailable
from gateway.routing.observations import Observations
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.triton.failures import NeverAnswered, is_models_answer
from gateway.triton.replica import Replica
from gateway.triton.transport import Transport

_OUTLASTS_UNLOAD = 1.0  # seconds that a call gets to end by itself


class Attempt(QueueEntry):
    """Waits in its model's queue, and then runs in a task of its own.

    It keeps its permit and its shared memory until Triton answers, even if its caller has left.
    """

    # These three are set once it has a permit.
    replica: Replica
    task: asyncio.Task[None]
    on_release: Callable[["Attempt"], None]

    released_at = 0.0
    on_send: Callable[[], None] | None = None
    _unloaded_at: float | None = None

    def __init__(self, context: RequestContext, model: Model, request: Request) -> None:
        cost = request.rows if model.mixes_requests and not model.decoupled else 1
        super().__init__(context.settings, context.deadline, context.priority, cost)
        self.tenant, self.rows_by_tenant = context.tenant.name, context.rows_by_tenant
        if not (model.decoupled or model.sequence_slots):
            self.size, self.callers = request.size, context.callers
        self.context, self.piece = context, context.in_pieces
        self.model = model
        self.version = context.version
        self.request = request
        self.may_run_twice = False
        self.force_shm = False  # use shared memory however small the tensors are
        self.first: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self.waiting_since: float | None = None  # for a response from Triton

    @property
    def hung_up(self) -> bool:
        return isinstance(self.context.interruption, HungUp)

    @property
    def explain_by(self) -> float:
        if self.context.callers > 1:
            return 0.0  # nobody gets the error of a merged call
        return math.inf if self.probe else self.context.deadline

    def release(self) -> None:
        """Gives its permit back, once."""
        if not self.released_at:
            self.released_at, self.waiting_since = monotonic(), None
            self.on_release(self)

    def about_to_send(self) -> list[tuple[str, str]]:
        """Raises if nobody wants the answer any more. Returns the gRPC metadata to send."""
        context, metadata = self.context, [*self.settings.triton_metadata.items()]
        if not self.probe:
            context.check()
        context.sent = True
        if self.on_send:
            self.on_send()
        if self.request.id != context.id:
            metadata.append(("x-request-id", context.id))
        if context.traceparent:
            metadata.append(("traceparent", context.traceparent))
        return metadata

    async def run(self, transport: Transport, observations: Observations) -> None:
        try:
            await self._call(transport, observations)
        except Exception as error:
            if isinstance(error, GatewayError):
                # A merged call's requests are sent again, and only then is it known who fails.
                uncounted = self.probe or self.context.callers > 1
                self._record_failure(error, observations, uncounted)
            self.fail(error)

    def _record_failure(self, error: GatewayError, seen: Observations, uncounted: bool) -> None:
        if self._unloaded_at is not None:
            return  # it would be held against the model's successor
        if isinstance(error, Overloaded) and "timeout" in self.request.parameters:
            return  # its caller chose how soon Triton's queue would refuse it
        if not (self.probe or self.model.decoupled or self.model.steps) and is_models_answer(error):
            seen.responded_at = monotonic()  # most backends count no execution for a failed batch
        seen.record_failure(error, monotonic(), uncounted)

    def fail(self, error: Exception) -> None:
        if not self.first.done():
            self.first.set_exception(error)

    def gives_up_on_a_frozen_replica(self, others: bool) -> bool:
        """It waits on, unless it can be run again on one of the `others`."""
        return others and self.may_run_twice and not self.first.done()

    def cancel_if_sent_before(self, limit: float) -> None:
        """Stands in for a gRPC deadline, which would cost 4% of a small request."""
        if self.granted_at < limit:
            self.fail(NeverAnswered(f'model "{self.model.name}" never answered'))
            self.task.cancel()

    def cancel_if_left_behind(self, now: float) -> None:
        """A hung model answers nothing even once it is unloaded. Its successor needs the permit."""
        if self._unloaded_at is None and self.model.key not in self.replica.catalog.by_key:
            self._unloaded_at = now
        if self._unloaded_at is None or now < self._unloaded_at + _OUTLASTS_UNLOAD:
            return
        if self.answered_after is None and (self.probe or self.has_no_caller()):
            self.fail(Unavailable(f'model "{self.model.name}" was unloaded; retry'))
            self.task.cancel()
        elif self.answered_after is None:
            self.release()  # its caller waits on, since it may only be slow

    def has_no_caller(self) -> bool:
        try:
            self.context.check()
        except GatewayError:
            return True
        return self.first.cancelled()

    def abandon(self) -> None:
        """Says that the caller wants no more responses."""
        if not self.first.cancel() and not self.first.cancelled():
            self.first.exception()  # otherwise asyncio logs that it was never retrieved

    async def _call(self, transport: Transport, observations: Observations) -> None:
        self._answer(await transport.infer(self.replica, self), observations)

    def _answer(self, reply: Reply | None, observations: Observations) -> None:
        now = monotonic()
        self.answered_after, self.context.answered = now - self.granted_at, True
        if not self.released_at:  # or else it is from a model that has since been unloaded
            observations.responded_at = now
        if not (self.probe or self.released_at):
            observations.record_served(self.model, self.request, self.context.timeout, now)
            observations.served += self.context.callers - 1
        if not self.first.done():
            self.first.set_result(reply)
