"""Gives up on calls to one Triton, but cancels them only while it answers.

A frozen Triton reads a call and its cancellation in the same instant when it resumes, and that can
crash it. A gRPC deadline would cancel too, so no call has one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import grpc

from gateway.runtime.background import BackgroundTasks

_PROMPT = 0.25  # a slower answer may be the first after a freeze
_MAX_UNANSWERED = 256


class PatientCalls:
    def __init__(self, ping: Callable[[], Awaitable[Any]]) -> None:
        self._ping = ping
        self._unwanted: set[asyncio.Future[Any]] = set()
        self._canceller: asyncio.Task[None] | None = None
        self._background = BackgroundTasks()

    async def close(self) -> None:
        await self._background.close()

    async def call(self, start: Callable[[], Awaitable[Any]], timeout: float, frozen: bool) -> Any:
        """Raises gRPC's error for a deadline after `timeout`."""
        if frozen and len(self._unwanted) >= _MAX_UNANSWERED:
            await asyncio.sleep(timeout)
            raise _timed_out()
        call = asyncio.ensure_future(start())
        try:
            await asyncio.wait([call], timeout=timeout)
        except asyncio.CancelledError:
            self.cancel(call)
            raise
        if not call.done():
            self.cancel(call)
            raise _timed_out()
        return call.result()

    def cancel(self, call: asyncio.Future[Any]) -> None:
        self._unwanted.add(call)
        call.add_done_callback(self._forget)
        if not self._canceller or self._canceller.done():
            self._canceller = self._background.start(self._cancel_when_answering())

    def _forget(self, call: asyncio.Future[Any]) -> None:
        self._unwanted.discard(call)
        if not call.cancelled():
            call.exception()  # otherwise asyncio logs that it was never retrieved

    async def _cancel_when_answering(self) -> None:
        prompt = _PROMPT
        while calls := [each for each in self._unwanted if not each.done()]:
            began = monotonic()
            await asyncio.gather(self._ping(), return_exceptions=True)
            if monotonic() - began > prompt:
                await asyncio.sleep(prompt := 2 * prompt)  # a distant Triton is never prompt
                continue
            self._unwanted.difference_update(calls)
            for call in calls:
                call.cancel()


def _timed_out() -> Exception:
    none = grpc.aio.Metadata()
    error: Exception = grpc.aio.AioRpcError(
        grpc.StatusCode.DEADLINE_EXCEEDED, none, none, "Deadline Exceeded"
    )
    return error
