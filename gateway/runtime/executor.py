"""Runs decoding and encoding: inline, queued on the event loop, or in a thread, by size.

simdjson and orjson hold the GIL, so running them in a thread does not free the event loop. It
also costs a seventh of the throughput. So threads get only the jobs that are long, or that Python
does value by value. Waiting jobs take turns by tenant and priority: see turns.py.
"""

import asyncio
import contextlib
import functools
import math
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from time import monotonic
from typing import TypeVar, TypeVarTuple

from gateway.runtime.turns import Turns
from gateway.tensors.offload import ThreadRequired, abandoned, on_the_loop, stop_if_abandoned

T = TypeVar("T")
Args = TypeVarTuple("Args")

INLINE_BYTES = 128 * 1024
MAX_LOOP_BYTES = 4 * 1024 * 1024
# The threads share the GIL. The second exists only so that one huge job does not block the rest.
# The third is kept from any one tenant, since a call of the tokenizer or the parser cannot pause.
_THREADS, _THREADS_FOR_ONE_TENANT = 3, 2
_SLICE = 0.02  # seconds
# The seconds over which a queue's rate is averaged. A rate taken from the last few jobs swings, and
# requests are then let in and shut out in waves.
_RATE_WINDOW = 0.5

# The tenant and the priority of the jobs that the current task runs. A lower number goes first.
job_owner: ContextVar[tuple[str, int]] = ContextVar("job_owner", default=("", 0))
_must_pause: ContextVar[Callable[[], bool]] = ContextVar("must_pause", default=lambda: False)


class _Paused(Exception):
    pass


def pause_point() -> None:
    """Call this after each step of a long job. It lets waiting jobs have the thread.

    The job is then aborted and called again, so it must keep its progress and go on from there.
    """
    stop_if_abandoned()
    if _must_pause.get()():
        raise _Paused


class _JobQueue:
    """Limits how many jobs run at once, and estimates how long the waiting ones will take."""

    def __init__(self, turns: Turns, clock: Callable[[], float]) -> None:
        self.turns = turns
        self._clock = clock
        self._bytes = Counter[tuple[str, int]]()  # by owner
        self._seconds_spent = self._bytes_done = 0.0  # recent ones weigh more
        self.ended_at = 0.0

    @contextlib.contextmanager
    def counting(self, work: int) -> Iterator[None]:
        owner = job_owner.get()
        self._bytes[owner] += work
        try:
            yield
        finally:
            self._bytes[owner] -= work

    async def slot(self, rank: int = 0) -> Callable[[], None]:
        """Waits for a slot, and returns the function that releases it."""
        tenant, priority = job_owner.get()
        await self.turns.take(tenant, (priority, rank))
        return functools.partial(self.turns.give_back, tenant)

    def record(self, work: int, seconds: float) -> None:
        """Of a job that has ended."""
        now = self._clock()
        weight, self.ended_at = math.exp((self.ended_at - now) / _RATE_WINDOW), now
        self._seconds_spent = self._seconds_spent * weight + seconds
        self._bytes_done = self._bytes_done * weight + work

    def backlog(self, work: int, coming: int = 0) -> float:
        ahead = coming + self._ahead(work)
        if not (ahead and self._bytes_done):
            return 0.0
        return (ahead / self.turns.for_one_tenant + work) * self._seconds_spent / self._bytes_done

    def _ahead(self, work: int) -> int:
        """Tenants take turns, so each of the others gets at most as much done as this one."""
        tenant, priority = job_owner.get()
        if self.turns.has_room(tenant):
            return 0
        by_tenant = Counter[str]()
        for (other, its_priority), size in self._bytes.items():
            if other != tenant or its_priority <= priority:
                by_tenant[other] += size
        return sum(min(size, by_tenant[tenant] + work) for size in by_tenant.values())


class CpuExecutor:
    """Runs the jobs of one stage, and knows how long its backlog will take."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._threads = ThreadPoolExecutor(_THREADS)
        # Jobs wait in these queues, because the thread pool's would keep a cancelled job's body.
        self._loop_queue = _JobQueue(Turns(1, 1), clock)
        self._thread_queue = _JobQueue(Turns(_THREADS, _THREADS_FOR_ONE_TENANT), clock)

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
        queue, asked = self._loop_queue, self._clock()
        with queue.counting(work):
            free = await queue.slot()
            began = max(asked, queue.ended_at)

            def release() -> None:
                queue.record(work, self._clock() - began)
                free()

            # Release on the next turn of the loop, so that other work runs between two jobs.
            asyncio.get_running_loop().call_soon(release)
            token = on_the_loop.set(True)
            try:
                return job()
            finally:
                on_the_loop.reset(token)

    async def _run_in_thread(self, work: int, job: Callable[[], T]) -> T:
        queue, loop, flag = self._thread_queue, asyncio.get_running_loop(), threading.Event()
        slices: list[float] = []  # the seconds of each

        def run_slice() -> T:
            began = self._clock()
            abandoned.set(flag)
            _must_pause.set(lambda: queue.turns.has_waiters() and self._clock() > began + _SLICE)
            try:
                return job()
            finally:
                slices.append(self._clock() - began)

        def release(free: Callable[[], None], done: Future[T]) -> None:
            """Only when the thread is free, which may be after the request has ended."""
            if not (done.cancelled() or isinstance(done.exception(), _Paused)):
                loop.call_soon_threadsafe(queue.record, work, sum(slices))
            loop.call_soon_threadsafe(free)

        with queue.counting(work):
            try:
                while True:
                    # Most jobs need one slice, so a new one passes those that have paused. Of
                    # these the shorter go first, and only a few go on at a time: each holds memory.
                    free = await queue.slot(work.bit_length() if slices else 0)
                    with contextlib.suppress(_Paused):
                        return await self._submit(run_slice, functools.partial(release, free))
            finally:
                flag.set()

    def _submit(self, job: Callable[[], T], ended: Callable[[Future[T]], None]) -> Awaitable[T]:
        running = self._threads.submit(job)
        running.add_done_callback(ended)
        return asyncio.wrap_future(running)

    def backlog(self, work: int, coming: int = 0) -> float:
        """The seconds until a new job would be done, behind `coming` bytes of jobs for the loop."""
        if work < INLINE_BYTES:
            return 0.0
        return self._loop_queue.backlog(work, coming) + self._thread_queue.backlog(work)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
