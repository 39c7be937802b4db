"""Where decoding and encoding run: at once, in turn on the event loop, or in a thread.

simdjson and orjson hold the interpreter, so a thread spares the loop nothing while they run, and
costs a seventh of the rate. Threads are for work that is long, or that Python does value by value.
"""

import asyncio
import contextlib
import functools
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar, TypeVarTuple

from gateway.tensors.offload import ThreadRequired, abandoned, on_the_loop

T = TypeVar("T")
Args = TypeVarTuple("Args")

AT_ONCE_BYTES = 128 * 1024
_IN_TURN_BYTES = 4 * 1024 * 1024
_THREADS = 2  # they share one interpreter; the second is so that a huge job blocks nobody


class _JobQueue:
    """Jobs that wait for one of a few places."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._free = asyncio.Semaphore(places)
        self._bytes = 0
        self._seconds_per_byte: deque[float] = deque(maxlen=5)
        self._freed_at = 0.0

    @contextlib.asynccontextmanager
    async def place(self, work: int) -> AsyncIterator[Callable[[], None]]:
        """Gives the way to free the place, which a job may hold for longer than anyone waits."""
        self._bytes += work
        try:
            asked = monotonic()
            await self._free.acquire()
            yield functools.partial(self._release, work, max(asked, self._freed_at))
        finally:
            self._bytes -= work

    def _release(self, work: int, began: float) -> None:
        self._freed_at = monotonic()
        self._seconds_per_byte.append((self._freed_at - began) / work)
        self._free.release()

    def backlog(self, work: int) -> float:
        if not (self._bytes and self._free.locked() and self._seconds_per_byte):
            return 0.0
        rates = sorted(self._seconds_per_byte)
        return (self._bytes / self._places + work) * rates[len(rates) // 2]


class CpuExecutor:
    """Runs the jobs of one stage, and knows how long its backlog will take."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        # Jobs wait here and not in the executor, which would keep a cancelled one's body.
        self._for_the_loop, self._for_a_thread = _JobQueue(1), _JobQueue(_THREADS)

    async def run(self, work: int, job: Callable[[*Args], T], *arguments: *Args) -> T:
        """`work` is the size of the job, in bytes of JSON."""
        if work < AT_ONCE_BYTES:
            return job(*arguments)
        whole = functools.partial(job, *arguments)
        if work <= _IN_TURN_BYTES:
            with contextlib.suppress(ThreadRequired):
                return await self._in_turn(work, whole)
        return await self._in_a_thread(work, whole)

    async def _in_turn(self, work: int, job: Callable[[], T]) -> T:
        async with self._for_the_loop.place(work) as free:
            asyncio.get_running_loop().call_soon(free)  # so all other work gets a turn between two
            token = on_the_loop.set(True)
            try:
                return job()
            finally:
                on_the_loop.reset(token)

    async def _in_a_thread(self, work: int, job: Callable[[], T]) -> T:
        async with self._for_a_thread.place(work) as free:
            loop, flag = asyncio.get_running_loop(), threading.Event()
            running = self._threads.submit(_flagged, flag, job)
            running.add_done_callback(lambda _: loop.call_soon_threadsafe(free))
            try:
                return await asyncio.wrap_future(running)
            finally:
                flag.set()

    def backlog(self, work: int) -> float:
        if work < AT_ONCE_BYTES:
            return 0.0
        return self._for_the_loop.backlog(work) + self._for_a_thread.backlog(work)

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def _flagged(flag: threading.Event, job: Callable[[], T]) -> T:
    abandoned.set(flag)
    return job()
