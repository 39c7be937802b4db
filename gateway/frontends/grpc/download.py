"""Watches how fast a caller takes its responses, and drops one that holds memory for too long."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from time import monotonic

from gateway.admission.budget import SMALL, TINY
from gateway.admission.transfers import Transfer
from gateway.context import RequestContext
from gateway.frontends.grpc.call import Call

# gRPC shows no progress within a message, so a caller gets the time that these rates would take.
_USUAL_BYTES_PER_SECOND = 8e6  # then it may be dropped if others need its memory
_LEAST_BYTES_PER_SECOND = 128e3  # then limits.download_timeout_ms begins


class Download:
    """The responses of one call, which are written one at a time."""

    def __init__(self, call: Call, on_drop: Callable[[], None]) -> None:
        self._call, self._on_drop = call, on_drop
        self._size = 0  # of the message that is being written
        self._since = monotonic()  # when that write began, or the last one ended
        self._moved = 0.0  # until then
        self._context: RequestContext | None = None  # of the last write
        self._dropped = False

    def holding(self, context: RequestContext) -> contextlib.AbstractContextManager[None]:
        """For the time in which this request's response waits for the caller."""
        if context.claim.total <= TINY:
            return contextlib.nullcontext()
        transfer = Transfer(context.claim, self._progress, self._drop)
        return self._call.shared.worker.budget.transfers.watch(transfer)

    @contextlib.contextmanager
    def writing(self, context: RequestContext, size: int) -> Iterator[None]:
        self._moved, self._since, self._size = self._progress(), monotonic(), size
        self._context = context
        limit = context.settings.limits.download_timeout_ms / 1000 + size / _LEAST_BYTES_PER_SECOND
        timer = asyncio.get_running_loop().call_later(limit, self._drop)
        try:
            yield
        except BaseException:  # gRPC goes on writing until the call is over
            self._call.handler.add_done_callback(lambda _: timer.cancel())
            raise
        timer.cancel()
        self._moved, self._since, self._size = self._moved + size, monotonic(), 0

    def _progress(self) -> int:
        """Time with nothing to write counts as progress: the caller is then not the one to wait."""
        assumed = (monotonic() - self._since) * _USUAL_BYTES_PER_SECOND
        return int(self._moved + (min(assumed, self._size) if self._size else assumed))

    def _drop(self) -> None:
        if self._dropped:
            return
        self._dropped, call, context = True, self._call, self._context
        call.shared.worker.metrics.dropped_replies.add(context.target.name if context else "")
        if context and self._size > SMALL:
            call.shared.unread.give_up(context, self._size, call.connection, call.handler)
        self._on_drop()
