"""A decoupled model's request inside Triton."""

import asyncio
import contextlib
from time import monotonic

from gateway.admission.capacity import Permit
from gateway.admission.model_queue import ModelQueue
from gateway.errors import GatewayError
from gateway.routing.attempt import Attempt
from gateway.routing.observations import Observations
from gateway.tensors.tensor import Reply
from gateway.triton.replica import Replica
from gateway.triton.transport import Job, Transport

# Triton 2.51 can crash or deadlock when a cancellation meets a request that is just starting,
# finishing, or has responses waiting to be written. So an unwanted stream is read on for a
# moment, in which a short one ends by itself, and is then cancelled just after a response,
# when the next one, which may be the last, is furthest away.
_GRACE = 0.3
_LULL = 0.002
_CANCEL_AT_THE_LATEST = 0.7


class StreamAttempt(Attempt):
    """`first` is None if the stream has no response. It reads no faster than its caller."""

    def __init__(
        self,
        job: Job,
        replica: Replica,
        gate: ModelQueue,
        permit: Permit,
        cancel: bool,
        patience: float,
    ) -> None:
        super().__init__(job, replica, gate, permit)
        self._later: asyncio.Queue[Reply | Exception] = asyncio.Queue(2)
        self._ending: Exception | None = None
        self._may_cancel = cancel
        self._patience = patience  # with an unwanted stream that may not be cancelled
        self._unwanted_since: float | None = None
        self._finished = False
        self._canceller: asyncio.TimerHandle | None = None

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
        while not self._later.empty():
            self._later.get_nowait()
        self._stop_wanting()

    def end_if_sent_before(self, limit: float) -> None:
        """A stream may last for as long as its caller reads; an unwanted one has its own timer."""

    def _stop_wanting(self) -> None:
        if self._unwanted_since is None:
            self._unwanted_since = monotonic()
            self._plan_cancel(self._unwanted_since, just_heard=False)

    def _plan_cancel(self, unwanted_since: float, just_heard: bool) -> None:
        unwanted_for = monotonic() - unwanted_since
        if self._finished or not self._may_cancel:
            delay = self._patience - unwanted_for
        elif just_heard and unwanted_for > _GRACE:
            delay = min(_LULL, _CANCEL_AT_THE_LATEST - unwanted_for)
        else:
            delay = _CANCEL_AT_THE_LATEST - unwanted_for
        if self._canceller:
            self._canceller.cancel()
        if not self.task.done():
            self._canceller = self.task.get_loop().call_later(max(delay, 0), self.task.cancel)

    async def fly(self, transport: Transport, observations: Observations) -> None:
        try:
            await super().fly(transport, observations)
        except asyncio.CancelledError:
            if self._answered_after is None and not self._ending:
                observations.rejected_at = monotonic()  # or impatient callers would hide a deadlock
            raise
        finally:
            if self._canceller:
                self._canceller.cancel()

    def _end(self, ending: Exception) -> None:
        if not self._ending:
            self._ending = ending
            if self._later.empty():
                self._later.put_nowait(ending)

    async def _exchange(self, transport: Transport, observations: Observations) -> None:
        async with contextlib.aclosing(transport.stream(self.replica, self.job)) as items:
            async for item in items:
                if item is None:
                    self._finish(observations)
                elif isinstance(item, GatewayError):
                    observations.record_failure(item, monotonic())
                    self.fail(item)
                    self._stop_wanting()
                elif self._answered_after is None:
                    self._answer(item, observations)
                else:
                    observations.succeeded_at, self.waiting_since = monotonic(), None
                    if self._unwanted_since is None:
                        await self._later.put(item)
                self.waiting_since = monotonic()
                self.deadline = self.waiting_since + self.job.context.timeout
                if self._unwanted_since is not None:
                    self._plan_cancel(self._unwanted_since, just_heard=True)
        self._finish(observations)

    def _finish(self, observations: Observations) -> None:
        self._finished = True
        if self._answered_after is None and not self._ending:
            self._answer(None, observations)
        self._end(StopAsyncIteration())
