"""Lets the calls that have piled up inside gRPC enter the pipeline together.

gRPC's Python server hands over one call in every few turns of the event loop. Under load, each is
then nearly answered before the next appears, so there is nothing to merge. gRPC does not show its
backlog. The size of a group therefore grows for as long as groups fill at once, and is halved when
one does not.
"""

import asyncio
from collections.abc import Callable
from typing import Any

_LARGEST_GROUP = 32
_TICK = 0.001  # a busy loop's ticks are longer, and it then takes calls more slowly too
_CALLS_PER_TICK = 3  # a backlog gives at least this many
_DENSE = 0.002  # seconds for each call; slower arrivals are never held
_PAUSE = 0.25  # after a group that did not fill, before the size grows again


class Arrivals:
    def __init__(
        self, clock: Callable[[], float], call_later: Callable[[float, Callable[[], None]], Any]
    ) -> None:
        self._clock, self._call_later = clock, call_later
        self._size, self._held, self._ticks_left = 1, 0, 0
        self._released_at = self._grows_at = 0.0
        self._group = asyncio.Event()
        self._timer: Any = None
        self.inside = 0  # calls that have joined and not ended; the caller takes them off

    def join(self) -> asyncio.Event | None:
        """What the call must wait for, if anything."""
        self.inside += 1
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
            self._ticks_left = 2 + self._size // _CALLS_PER_TICK
            self._timer = self._call_later(_TICK, self._tick)
        return self._group

    def _tick(self) -> None:
        self._ticks_left -= 1
        if self._ticks_left:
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
