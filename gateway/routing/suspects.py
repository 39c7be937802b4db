"""Keeps callers who send bad input from costing the others more than half of a model. No I/O.

One bad request fails its whole batch, and finding it takes several more calls. So a request goes
alone if its connection's last request failed, or if the same input has failed before.

Failed merged work is also paced, because a caller can vary both. While others are being served, it
gets a third of the time. The pauses delay the next suspect, and the reply to the next error.
"""

import zlib
from collections.abc import Callable, Hashable

from gateway.tensors.tensor import Request

_REMEMBERED_FOR = 10.0
_MOST_MARKS = 1024
_CHECKED_BYTES = 2**18  # of each tensor; a good request that looks alike only goes alone
_PAUSE_PER_SECOND = 3.0
_UNPACED = 0.1  # seconds of pause that are forgiven, so that a rare mistake is answered at once
_LONGEST_PAUSE = 2.0
_OTHERS_ARE_SERVED_FOR = 1.0


class Suspects:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.marks: dict[Hashable, float] = {}  # each with its expiry, oldest first
        self._clock = clock
        self._served_until = self._paused_until = 0.0

    def include(self, peer: Hashable, request: Request) -> bool:
        now = self._clock()
        while self.marks and self.marks[oldest := next(iter(self.marks))] < now:
            del self.marks[oldest]
        return peer in self.marks or _checksum(request) in self.marks

    def add(self, peer: Hashable, request: Request) -> None:
        # Connections may be shared through a pool, so a known input is the better mark.
        checksum = _checksum(request)
        for mark in [checksum] if checksum in self.marks or not peer else [checksum, peer]:
            self.marks.pop(mark, None)
            self.marks[mark] = self._clock() + _REMEMBERED_FOR
        while len(self.marks) > _MOST_MARKS:
            del self.marks[next(iter(self.marks))]

    def remove(self, peer: Hashable, request: Request) -> None:
        self.marks.pop(peer, None)
        self.marks.pop(_checksum(request), None)

    def served_others(self, seconds: float) -> None:
        """A call that took so long has succeeded."""
        self._served_until = self._clock() + _OTHERS_ARE_SERVED_FOR + 2 * seconds

    @property
    def delay_others(self) -> bool:
        return self._clock() < self._served_until

    def charge(self, seconds: float) -> None:
        """For time that went into a failure."""
        if self.delay_others:
            now = self._clock()
            until = max(self._paused_until, now - _UNPACED) + _PAUSE_PER_SECOND * seconds
            self._paused_until = min(until, now + _LONGEST_PAUSE)

    def pause(self, deadline: float) -> float:
        """The seconds to wait. A caller keeps at least half of the time that it has left."""
        now = self._clock()
        return max(min(self._paused_until - now, (deadline - now) / 2), 0.0)


def _checksum(request: Request) -> int:
    value = 0
    for tensor in request.inputs:
        for chunk in tensor.chunks:
            value = zlib.crc32(chunk[:_CHECKED_BYTES], value)
    return zlib.crc32(repr(request.parameters).encode(), value)
