"""A request inside Triton. It holds its permit until Triton is done, whatever its caller does."""

import asyncio
from time import monotonic

from gateway.admission.capacity import Permit
from gateway.admission.model_queue import ModelQueue
from gateway.errors import GatewayError
from gateway.routing.observations import Observations
from gateway.tensors.tensor import Reply
from gateway.triton.failures import NeverAnswered
from gateway.triton.replica import Replica
from gateway.triton.transport import Job, Transport


class Attempt:
    task: asyncio.Task[None]  # that runs `fly`

    def __init__(self, job: Job, replica: Replica, gate: ModelQueue, permit: Permit) -> None:
        self.job = job
        self.replica = replica
        self.first: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self.waiting_since: float | None = permit.granted_at
        self.deadline = job.context.deadline
        self._gate = gate
        self._permit = permit
        self._answered_after: float | None = None

    async def fly(self, transport: Transport, observations: Observations) -> None:
        try:
            await self._exchange(transport, observations)
        except Exception as error:
            if isinstance(error, GatewayError):
                observations.record_failure(error, monotonic())
            self.fail(error)
        finally:
            self._gate.release(self._permit, self._answered_after)

    def fail(self, error: Exception) -> None:
        if not self.first.done():
            self.first.set_exception(error)

    def end_if_sent_before(self, limit: float) -> None:
        """The backstop. A gRPC deadline on each call would cost 4% of a small request."""
        if self._permit.granted_at < limit:
            self.fail(NeverAnswered(f'model "{self.job.model.name}" never answered'))
            self.task.cancel()

    def abandon(self) -> None:
        """Its caller wants no more."""
        if not self.first.cancel() and not self.first.cancelled():
            self.first.exception()  # or asyncio would log that nobody looked

    async def _exchange(self, transport: Transport, observations: Observations) -> None:
        self._answer(await transport.infer(self.replica, self.job), observations)

    def _answer(self, reply: Reply | None, observations: Observations) -> None:
        observations.succeeded_at = monotonic()
        self._answered_after = observations.succeeded_at - self._permit.granted_at
        if not self.first.done():
            self.first.set_result(reply)
