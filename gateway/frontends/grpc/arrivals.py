"""Lets the calls that have piled up inside gRPC enter the pipeline together.

gRPC's Python server hands over one call in every few turns of the event loop. Under load, each is
then nearly answered before the next appears, so there is nothing to merge. gRPC does not show its
backlog, but a worker that has one is never idle. So the size of a group grows for as long as groups
fill while the worker is busy, and is halved when one does not.
"""

import asyncio
from collections.abc import Callable
from time import thread_time
from typing import Any

_LARGEST_GROUP = 32
_TICK, _LONGEST_WAIT = 0.002, 0.025
_BUSY = 0.6  # of its time; even under a backlog it waits for gRPC's threads
_DENSE = 0.002  # seconds for each call; slower arrivals are never held
_PAUSE = 0.25  # after a group that did not fill, before the size grows again


def busy_seconds() -> float:
    """The time that this thread has run, or on Linux also waited for a CPU on a busy host."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return thread_time() + int(file.read(128).split()[1]) / 1e9
    except OSError:
        return thread_time()


class Arrivals:
    def __init__(
        self,
        clock: Callable[[], float],
        cpu_clock: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], Any],
    ) -> None:
        self._clock, self._cpu_clock, self._call_later = clock, cpu_clock, call_later
        self._size, self._held = 1, 0
        self._began = self._cpu_before = 0.0  # when the group's first call came
        self._released_at = self._grows_at = 0.0
        self._group = asyncio.Event()
        self._timer: Any = None
        self.inside = 0  # the calls that have begun and not ended; their handler counts them

    def join(self) -> asyncio.Event | None:
        """What the call must wait for, if anything."""
        now = self._clock()
        if not self._held and now - self._released_at > _DENSE * self._size:
            self._size, self._released_at = 1, now
            return None
        self._held += 1
        if self._held >= self._size:
            if self.inside > self._size and now >= self._grows_at:
                self._size = min(self._size + 1, _LARGEST_GROUP)
            self._release()
            return None
        if self._held == 1:
            self._began, self._cpu_before = now, self._cpu_clock()
            self._timer = self._call_later(_TICK, self._tick)
        return self._group

    def _tick(self) -> None:
        waited, worked = self._clock() - self._began, self._cpu_clock() - self._cpu_before
        if waited < _LONGEST_WAIT and worked > _BUSY * (waited - _TICK / 2):
            self._timer = self._call_later(_TICK, self._tick)
            return
        # Steady traffic would go on filling a small group, and wait for no gain.
        self._size = self._size // 2 if self._size >= _LARGEST_GROUP // 4 else 1
        self._grows_at = self._clock() + _PAUSE
        self._release()

    def _release(self) -> None:
        self._held, self._released_at = 0, self._clock()
        if self._timer:
            self._timer.cancel()
            self._group.set()
            self._timer, self._group = None, asyncio.Event()
