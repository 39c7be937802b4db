"""Runs decoding and encoding: inline, queued on the event loop, or in a thread, by size.

simdjson and orjson hold the GIL, so running them in a thread does not free the event loop. It
also costs a seventh of the throughput. So threads get only the jobs that are long, or that Python
does value by value.
"""

import asyncio
import contextlib
import functools
import math
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar, TypeVarTuple

from gateway.tensors.offload import ThreadRequired, abandoned, on_the_loop

T = TypeVar("T")
Args = TypeVarTuple("Args")

INLINE_BYTES = 128 * 1024
MAX_LOOP_BYTES = 4 * 1024 * 1024
# The threads share the GIL. The second exists only so that one huge job does not block the rest.
_THREADS = 2
# The seconds over which a queue's rate is averaged. A rate taken from the last few jobs swings, and
# requests are then let in and shut out in waves.
_RATE_WINDOW = 0.5


class _JobQueue:
    """Limits how many jobs run at once, and estimates how long the waiting ones will take."""

    def __init__(self, slots: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._slots = slots
        self._free = asyncio.Semaphore(slots)
        self._bytes = 0
        self._seconds_spent = self._bytes_done = 0.0  # recent ones weigh more
        self._freed_at = 0.0

    @contextlib.asynccontextmanager
    async def slot(self, work: int) -> AsyncIterator[Callable[[], None]]:
        """Waits for a slot, and yields the function that releases it.

        Leaving the block does not release the slot: a thread may outlast a cancelled request.
        """
        self._bytes += work
        try:
            asked = self._clock()
            await self._free.acquire()
            yield functools.partial(self._release, work, max(asked, self._freed_at))
        finally:
            self._bytes -= work

    def _release(self, work: int, began: float) -> None:
        now = self._clock()
        weight, self._freed_at = math.exp((self._freed_at - now) / _RATE_WINDOW), now
        self._seconds_spent = self._seconds_spent * weight + now - began
        self._bytes_done = self._bytes_done * weight + work
        self._free.release()

    def backlog(self, work: int, coming: int = 0) -> float:
        ahead = coming + (self._bytes if self._free.locked() else 0)
        if not (ahead and self._bytes_done):
            return 0.0
        return (ahead / self._slots + work) * self._seconds_spent / self._bytes_done


class CpuExecutor:
    """Runs the jobs of one stage, and knows how long its backlog will take."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        # Jobs wait in these queues, because the thread pool's would keep a cancelled job's body.
        self._loop_queue, self._thread_queue = _JobQueue(1, clock), _JobQueue(_THREADS, clock)

    async def run(self, work: int, job: Callable[[*Args], T], *arguments: *Args) -> T:
        """`work` is the size of the job, in bytes of JSON."""
        if work < INLINE_BYTES:
            return job(*arguments)
        whole = functools.partial(job, *arguments)
        if work <= MAX_LOOP_BYTES:
            with contextlib.suppress(ThreadRequired):
                return await self._run_on_loop(work, whole)
        return await self._run_in_thread(work, whole)

    async def _run_on_loop(self, work: int, job: Callable[[], T]) -> T:
        async with self._loop_queue.slot(work) as free:
            # Release on the next turn of the loop, so that other work runs between two jobs.
            asyncio.get_running_loop().call_soon(free)
            token = on_the_loop.set(True)
            try:
                return job()
            finally:
                on_the_loop.reset(token)

    async def _run_in_thread(self, work: int, job: Callable[[], T]) -> T:
        async with self._thread_queue.slot(work) as free:
            loop, flag = asyncio.get_running_loop(), threading.Event()
            running = self._threads.submit(_run_abandonable, flag, job)
            running.add_done_callback(lambda _: loop.call_soon_threadsafe(free))
            try:
                return await asyncio.wrap_future(running)
            finally:
                flag.set()

    def backlog(self, work: int, coming: int = 0) -> float:
        """The seconds until a new job would be done, behind `coming` bytes of jobs for the loop."""
        if work < INLINE_BYTES:
            return 0.0
        return self._loop_queue.backlog(work, coming) + self._thread_queue.backlog(work)

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def _run_abandonable(flag: threading.Event, job: Callable[[], T]) -> T:
    abandoned.set(flag)
    return job()
