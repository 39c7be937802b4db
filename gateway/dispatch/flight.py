"""A request inside Triton. It holds its permit until Triton is done, whatever its caller does."""

import asyncio
import contextlib
from time import monotonic

from gateway.admission.gate import Gate
from gateway.admission.lane import Permit
from gateway.dispatch.evidence import Evidence
from gateway.errors import GatewayError
from gateway.protocol.tensor import Reply
from gateway.triton.replica import Replica
from gateway.triton.transport import Job, Transport

# Some releases crash when a request is cancelled within a millisecond of being sent.
_EARLIEST_CANCEL = 0.02


class Flight:
    def __init__(self, job: Job, replica: Replica, gate: Gate, permit: Permit) -> None:
        self.job = job
        self.replica = replica
        self.first: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self.waiting_since: float | None = permit.granted_at
        self.deadline = job.call.deadline
        self.task: asyncio.Task[None] | None = None
        self._gate = gate
        self._permit = permit
        self._answered_after: float | None = None

    async def fly(self, transport: Transport, evidence: Evidence) -> None:
        try:
            await self._exchange(transport, evidence)
        except Exception as error:
            if isinstance(error, GatewayError):
                evidence.record_failure(error, monotonic())
            self.fail(error)
        finally:
            self._gate.release(self._permit, self._answered_after)

    def fail(self, error: Exception) -> None:
        if not self.first.done():
            self.first.set_exception(error)

    def abandon(self) -> None:
        """Its caller wants no more."""
        if not self.first.cancel() and not self.first.cancelled():
            self.first.exception()  # or asyncio would log that nobody looked

    async def _exchange(self, transport: Transport, evidence: Evidence) -> None:
        self._answer(await transport.infer(self.replica, self.job), evidence)

    def _answer(self, reply: Reply | None, evidence: Evidence) -> None:
        evidence.succeeded_at = monotonic()
        self._answered_after = evidence.succeeded_at - self._permit.granted_at
        if not self.first.done():
            self.first.set_result(reply)


class StreamFlight(Flight):
    """`first` is None if the stream has no response. It reads no faster than its caller."""

    def __init__(
        self, job: Job, replica: Replica, gate: Gate, permit: Permit, cancel: bool, backstop: float
    ) -> None:
        super().__init__(job, replica, gate, permit)
        self._later: asyncio.Queue[Reply | Exception] = asyncio.Queue(2)
        self._ending: Exception | None = None
        self._may_cancel = cancel
        self._backstop = backstop
        self._abandoned = False

    async def next(self) -> Reply | None:
        """Each response after the first, and then None."""
        item = self._ending if self._ending and self._later.empty() else await self._later.get()
        if isinstance(item, StopAsyncIteration):
            return None
        if isinstance(item, Exception):
            raise item
        return item

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._end(error)

    def abandon(self) -> None:
        super().abandon()
        self._abandoned = True
        while not self._later.empty():
            self._later.get_nowait()
        if self.task and not self.task.done():
            earliest = self._permit.granted_at + _EARLIEST_CANCEL - monotonic()
            delay = max(earliest, 0.001) if self._may_cancel else self._backstop
            timer = self.task.get_loop().call_later(delay, self.task.cancel)
            self.task.add_done_callback(lambda _: timer.cancel())

    def _end(self, ending: Exception) -> None:
        self._ending = self._ending or ending
        if self._later.empty():
            self._later.put_nowait(ending)

    async def _exchange(self, transport: Transport, evidence: Evidence) -> None:
        async with contextlib.aclosing(transport.stream(self.replica, self.job)) as replies:
            async for reply in replies:
                if self._answered_after is None:
                    self._answer(reply, evidence)
                elif not self._abandoned:
                    evidence.succeeded_at, self.waiting_since = monotonic(), None
                    await self._later.put(reply)
                self.waiting_since = monotonic()
                self.deadline = self.waiting_since + self.job.call.timeout
        if self._answered_after is None:
            self._answer(None, evidence)
        self._end(StopAsyncIteration())
