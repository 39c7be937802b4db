"""Limits the memory of messages that are still arriving.

gRPC tells the size of a message only once all of it is in memory, so the byte budget cannot claim
it first. What can be seen is how many calls are reading, and how much the process has grown.
"""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary

import psutil

from gateway.admission.budget import ByteBudget
from gateway.config.settings import Limits
from gateway.context import RequestContext
from gateway.errors import Overloaded

# So many calls of one tenant on one connection read at once, and flow control keeps the other
# messages with their sender. So many of all connections are never refused.
_AT_ONCE = 4
_REVIEW_EVERY = 0.05
_CALM_REVIEWS = 200  # freed memory is not returned at once, so growth is remembered for this long
_NO_ROOM = "too many large messages are arriving at once (limits.max_queued_bytes); retry later"


class Turn:
    """A call's turn to read. It lapses, because a stalled upload looks the same as a slow one."""

    def __init__(self, turns: asyncio.Semaphore, seconds: float) -> None:
        self._turns, self._seconds = turns, seconds
        self._timer: asyncio.TimerHandle | None = None
        self._held = False

    async def __aenter__(self) -> None:
        await self._turns.acquire()
        self._held = True
        if self._turns.locked():  # so one turn always comes free
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._release)

    async def __aexit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._release()

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._turns.release()


class Uploads:
    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._process = psutil.Process()
        self._turns = WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._reading: dict[RequestContext, bool] = {}  # oldest first; whether a review has seen it
        self._unclaimed_before = self._reviews_left = 0

    def turn(self, peer: str, tenant: str, limits: Limits) -> Turn:
        """Behind a proxy, one connection carries the calls of many tenants."""
        if (turns := self._turns.get((peer, tenant))) is None:
            turns = self._turns[peer, tenant] = asyncio.Semaphore(_AT_ONCE)
        return Turn(turns, limits.upload_timeout_ms / 1000)

    def begin(self, context: RequestContext) -> None:
        self._reading[context] = False
        if len(self._reading) > _AT_ONCE:
            if not self._reviews_left:
                self._unclaimed_before = self._unclaimed()
                asyncio.get_running_loop().call_later(_REVIEW_EVERY, self._review)
            self._reviews_left = _CALM_REVIEWS

    def end(self, context: RequestContext) -> None:
        del self._reading[context]

    def _unclaimed(self) -> int:
        memory = self._process.memory_info()
        return memory.rss - getattr(memory, "shared", 0) - self._budget.held

    def _review(self) -> None:
        """A small message has arrived before a second review sees it, and is never refused."""
        long = [context for context, seen in self._reading.items() if seen][_AT_ONCE:]
        self._reading = dict.fromkeys(self._reading, True)
        if long:
            self._reviews_left = _CALM_REVIEWS
            grown = self._unclaimed() - self._unclaimed_before
            for context in long:
                if grown > context.settings.limits.max_queued_bytes:
                    context.interrupt(Overloaded(_NO_ROOM, reason="bytes"))
        self._reviews_left -= 1
        if self._reviews_left:
            asyncio.get_running_loop().call_later(_REVIEW_EVERY, self._review)
