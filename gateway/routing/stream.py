"""A call to a decoupled model, which may give any number of responses."""

import asyncio
import contextlib
from time import monotonic

from gateway.admission.job import Permit
from gateway.errors import GatewayError
from gateway.routing.attempt import Attempt
from gateway.routing.call import Call, CallServices
from gateway.routing.observations import Observations
from gateway.tensors.tensor import Reply
from gateway.triton.replica import Replica

# Triton 2.51 can crash or deadlock if it cancels a request that is just starting or finishing, or
# whose responses are waiting to be written. So an abandoned stream is first read on for a moment,
# in which a short one ends by itself. It is then cancelled just after a response, because that is
# when the next response, which may be the last, is furthest away.
_GRACE = 0.3
_AFTER_A_RESPONSE = 0.002
_CANCEL_AT_THE_LATEST = 0.7

# A decoupled model may give no response to a step until the next has come, and Triton does not say
# when it has received one. So the next step follows once this one must long have arrived.
_STEP_ARRIVES_WITHIN = 0.05
_STEP_BYTES_PER_SECOND = 50e6


class StreamCall(Call):
    """Reads from Triton no faster than its caller does."""

    def __init__(
        self, services: CallServices, permit: Permit, replica: Replica, seen: Observations
    ) -> None:
        super().__init__(services, permit, replica, seen)
        self._later: asyncio.Queue[Reply | Exception] = asyncio.Queue(2)
        self._ending: Exception | None = None
        self._abandoned_at: float | None = None
        self._finished = False
        self._cancel_timer: asyncio.TimerHandle | None = None

    async def next(self) -> Reply | None:
        """Each response after the first, and then None."""
        item = self._ending if self._ending and self._later.empty() else await self._later.get()
        if isinstance(item, StopAsyncIteration):
            return None
        if isinstance(item, Exception):
            raise item
        return item

    def about_to_send(self) -> list[tuple[str, str]]:
        metadata = super().about_to_send()
        if position := self.lead.position:
            delay = _STEP_ARRIVES_WITHIN + self.request.size / _STEP_BYTES_PER_SECOND
            self.task.get_loop().call_later(delay, position.leave)
        return metadata

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._end(error)

    def abandon(self) -> None:
        super().abandon()
        while not self._later.empty():
            self._later.get_nowait()
        self._discard_the_rest()

    def gives_up_on_a_frozen_replica(self, others: bool) -> bool:
        """A caller of a stream would rather start again than wait through a long silence."""
        return not self.probe

    def callers(self) -> list[Attempt]:
        if self._abandoned_at is not None:
            return []
        return super().callers() if self.permit.answered_after is None else self.attempts

    def cancel_if_sent_before(self, limit: float) -> None:
        """A stream may last for as long as its caller reads. An abandoned one has its own timer."""

    def _discard_the_rest(self) -> None:
        if self._abandoned_at is None:
            self._abandoned_at = monotonic()
            self._schedule_cancel(self._abandoned_at, just_responded=False)

    def _schedule_cancel(self, abandoned_at: float, just_responded: bool) -> None:
        elapsed = monotonic() - abandoned_at
        if self._finished or not self.settings.for_model(self.model.name).cancel:
            delay = self.settings.max_timeout_ms / 1000 - elapsed
        elif just_responded and elapsed > _GRACE:
            delay = min(_AFTER_A_RESPONSE, _CANCEL_AT_THE_LATEST - elapsed)
        else:
            delay = _CANCEL_AT_THE_LATEST - elapsed
        if self._cancel_timer:
            self._cancel_timer.cancel()
        if not self.task.done():
            loop = self.task.get_loop()
            self._cancel_timer = loop.call_later(max(delay, 0), self.replica.cancel, self.task)

    async def _call(self) -> None:
        try:
            await self._read()
        except asyncio.CancelledError:
            if self.permit.answered_after is None and not self._ending:
                # Without this, callers who hang up early would hide a deadlock from health.
                self._seen.rejected_at = monotonic()
            raise
        finally:
            if self._cancel_timer:
                self._cancel_timer.cancel()

    def _end(self, ending: Exception) -> None:
        if not self._ending:
            self._ending = ending
            if self._later.empty():
                self._later.put_nowait(ending)

    async def _read(self) -> None:
        async with contextlib.aclosing(
            self._services.transport.stream(self.replica, self)
        ) as items:
            async for item in items:
                if item is None:
                    self._finish()
                elif isinstance(item, GatewayError):
                    self._record_failure(item)
                    self.fail(item)
                    self._discard_the_rest()
                elif self.permit.answered_after is None:
                    self._answer(item)
                else:
                    self._seen.responded_at, self.waiting_since = monotonic(), None
                    self.permit.responded_again = True
                    if self._abandoned_at is None:
                        await self._later.put(item)
                self.waiting_since = monotonic()
                self.deadline = self.waiting_since + self.lead.timeout
                if self._abandoned_at is not None:
                    self._schedule_cancel(self._abandoned_at, just_responded=True)
        self._finish()

    def _finish(self) -> None:
        self._finished = True
        if self.permit.answered_after is None and not self._ending:
            self._answer(None)
        self._end(StopAsyncIteration())

    def _answer(self, reply: Reply | None) -> None:
        self._note_answer(reply)
        self._hand_out([reply])
        if not self.permit.released_at:
            self._services.on_response(self)
