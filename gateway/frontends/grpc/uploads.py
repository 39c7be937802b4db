"""Limits the memory of messages that are still arriving.

gRPC shows a message only once all of it is in memory, so the byte budget cannot claim it first. A
read cannot be paused or taken back, and an idle stream always has one open. So the only way to stop
an upload is to end its call. The process's memory and its sockets' counters each give an upper
bound of what is arriving, and calls are ended only when both are too high.
"""

import asyncio
import ctypes
import mmap
import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

import psutil

from gateway.admission.budget import TINY, ByteBudget
from gateway.config.live import LiveSettings
from gateway.config.settings import MIB, Limits
from gateway.errors import Overloaded
from gateway.frontends.grpc.brake import Brake
from gateway.frontends.grpc.connections import Connection, Connections

# So many calls of one tenant on one connection read at once, and flow control keeps the other
# messages with their sender. While the worker has no more than this, none is refused.
_AT_ONCE = 4
_REVIEW_EVERY = 0.025
_BRAKE_REVIEWS = 3  # time for the loop to catch up, and for refused calls to end
_CALM = 5.0  # after so long without a refusal, what is not arriving is taken for other memory
_STATM = "/proc/self/statm"
_NO_ROOM = "too many large messages are arriving at once (limits.max_queued_bytes); retry later"
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has and needs it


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


@dataclass(eq=False, slots=True)
class Upload:
    """A call's wait for its next message. Refusing it raises Overloaded from its `with` block."""

    _uploads: "Uploads"
    connection: Connection
    tenant: str
    is_stream: bool = False
    last_was_small: bool = False  # of the stream's messages
    _refused: bool = False
    _task: Any = None

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        self._uploads.begin(self)

    def __exit__(self, kind: object, *_: object) -> None:
        self._uploads.end(self)
        if self._refused and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise Overloaded(_NO_ROOM, reason="bytes") from None

    def refuse(self) -> None:
        if not self._refused:  # a second cancel would end the call without a status
            self._refused = True
            self._task.cancel()


class Uploads:
    def __init__(
        self, budget: ByteBudget, settings: LiveSettings, connections: Connections
    ) -> None:
        self._budget, self._settings, self._connections = budget, settings, connections
        # Kept open: the brake's thread may wait for the GIL after each system call.
        self._statm = os.open(_STATM, os.O_RDONLY) if os.path.exists(_STATM) else None
        self._turns = WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._open: dict[Upload, int] = {}  # oldest first, with the number of reviews before it
        self._reviews, self._reviewing, self._calm_at = 0, False, 0.0
        self._other_memory = self._unclaimed()  # neither claimed nor arriving
        self._lowest = self._other_memory  # since the last count, which is too slow for each review
        self._reviewed_at, self._brake_above, self._brake_until = 0.0, 0, 0
        self._flooded = False  # some call was refused, and it has not been calm since
        self._brake = Brake(connections, self._needs_brake)

    def turn(self, peer: str, tenant: str, limits: Limits) -> Turn:
        """Behind a proxy, one connection carries the calls of many tenants."""
        if (turns := self._turns.get((peer, tenant))) is None:
            turns = self._turns[peer, tenant] = asyncio.Semaphore(_AT_ONCE)
        return Turn(turns, limits.upload_timeout_ms / 1000)

    def begin(self, upload: Upload) -> None:
        self._open[upload] = self._reviews
        if not self._reviewing and len(self._open) > _AT_ONCE:
            self._plan_review()

    def end(self, upload: Upload) -> None:
        del self._open[upload]

    def _plan_review(self) -> None:
        self._reviewing = len(self._open) > _AT_ONCE
        self._brake.watch(self._reviewing)
        if self._reviewing:
            self._reviewed_at, limit = monotonic(), self._limit()
            self._brake_above = min(self._other_memory + limit, self._unclaimed() + limit // 2)
            asyncio.get_running_loop().call_later(_REVIEW_EVERY, self._review)

    def _unclaimed(self) -> int:
        if self._statm is None:
            return psutil.Process().memory_info().rss - self._budget.held
        _, resident, shared, *_ = os.pread(self._statm, 256, 0).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE - self._budget.held

    def _limit(self) -> int:
        """Lower during a flood, which goes on arriving for a moment after each refusal."""
        limits = self._settings.current.limits
        return max(limits.max_queued_bytes, limits.max_body_bytes) // (2 if self._flooded else 1)

    def _needs_brake(self) -> bool:
        """Runs in the brake's thread."""
        late = monotonic() > self._reviewed_at + 2 * _REVIEW_EVERY
        if late and (self._flooded or self._unclaimed() > self._brake_above):
            self._brake_until = self._reviews + _BRAKE_REVIEWS
        return self._reviews < self._brake_until

    def _review(self) -> None:
        self._reviews += 1
        self._plan_review()
        limit, unclaimed = self._limit(), self._unclaimed()
        self._lowest = min(self._lowest, unclaimed)
        too_high = max(self._other_memory + limit, self._lowest + limit // 8)
        if unclaimed > too_high or monotonic() > self._calm_at:
            self._look_closely(limit)

    def _look_closely(self, limit: int) -> None:
        limits, now = self._settings.current.limits, monotonic()
        # A small message has arrived before a second review sees it, and is never refused.
        long = [each for each, before in self._open.items() if self._reviews - before > 1]
        grown = max(self._unclaimed() - self._other_memory, 0)
        if (counted := self._count(long, grown, limits)) > limit:
            self._flooded = True
            self._calm_at, self._brake_until = now + _CALM, self._reviews + _BRAKE_REVIEWS
            self._refuse(long, now - limits.upload_timeout_ms / 1000)
        elif _malloc_trim and grown > limit // 2:
            _malloc_trim(0)  # or the memory of calls that have ended would go on counting
        self._lowest = unclaimed = self._unclaimed()
        if now > self._calm_at:
            self._flooded = False
            grown = max(unclaimed - self._other_memory, 0)
            self._calm_at, self._other_memory = now + _CALM, unclaimed - min(counted, grown)

    def _count(self, long: list[Upload], grown: int, limits: Limits) -> int:
        """The most that can be arriving."""
        waiting = Counter(each.connection for each in self._open)
        unary = Counter(each.connection for each in long if not each.is_stream)
        connections = self._connections.count()
        for each in connections:
            if not each.received:  # there is no counter, and a stream may well be idle
                each.arriving = unary[each] * limits.max_body_bytes
            each.arriving = min(each.arriving, grown, waiting[each] * limits.max_body_bytes)
        return min(sum(each.arriving for each in connections), grown)

    def _refuse(self, long: list[Upload], stalled_before: float) -> None:
        for upload in to_refuse(long, stalled_before):
            upload.refuse()
            # How much this frees is not known. If it is too little, the count rises again.
            upload.connection.arriving = 0


def to_refuse(uploads: list[Upload], stalled_before: float) -> list[Upload]:
    """Those to end, of `uploads` that come oldest first. Quiet connections lose none.

    The calls of one connection cannot be told apart, so the likeliest go first. Many go at once,
    since the next chance may come late.
    """
    busy = {each.connection for each in uploads if each.connection.arriving > TINY}
    least = min(sum(each.arriving for each in busy) / max(len(busy), 1) / 2, MIB)
    suspects = [u for u in uploads if u.connection in busy and u.connection.arriving >= least]
    if stalled := [each for each in suspects if each.connection.grew_at < stalled_before]:
        return stalled
    if len(likely := [each for each in suspects if not each.last_was_small]) > 1:
        suspects = likely
    calls, tenants = Counter(each.tenant for each in suspects), set[str]()
    for tenant, _ in calls.most_common():
        if 2 * sum(calls[each] for each in tenants) <= len(suspects):
            tenants.add(tenant)
    suspects = [each for each in suspects if each.tenant in tenants]
    return suspects[min(_AT_ONCE, (len(suspects) + 1) // 2) :]
