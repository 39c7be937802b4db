"""Which of a model's requests are kept out of other requests' batches and calls. No I/O.

To run alone costs a whole execution, and gains nothing if the model fails bad requests one by one,
or is broken. So it is done only as far as it has helped: a request that fails beside others and
then succeeds apart was a *victim*. While there are victims, a request goes alone from the start if
the same input has failed alone, or the last request on its connection has.

A caller can vary both. So the errors of a merged model, whose failures cost most, are also delayed
while others are being served. That leaves the failures about a quarter of the model's time.
"""

import enum
import zlib
from collections.abc import Hashable

from gateway.tensors.tensor import Request

_ON_TRUST, _REGAINED_PER_SECOND = 8, 0.2  # second runs that need no victim
_FOR_A_VICTIM, _MOST = 3, 16  # the last also limits how many suspects wait
_REMEMBERED_FOR = 10.0  # a victim, a connection or an input
_MOST_MARKS = 1024
_CHECKED_BYTES = 2**18  # of each tensor; a good request that looks alike only goes alone
_PAUSE_PER_SECOND = 3.0
_UNPACED = 0.1  # seconds of pause that are forgiven, so that a rare mistake is answered at once
_LONGEST_PAUSE = 2.0
_OTHERS_ARE_SERVED_FOR = 1.0


class Suspicion(enum.Enum):
    INPUT = enum.auto()  # it has failed alone before
    CONNECTION = enum.auto()  # another input on it has


class Isolation:
    def __init__(self, now: float) -> None:
        self.under_way = 0  # requests that wait or run alone, with input that may be good
        self._marks: dict[Hashable, float] = {}  # each with its expiry, oldest first
        self._credit, self._credit_at = float(_ON_TRUST), now
        self._needed_until = self._served_until = self._paused_until = 0.0

    def suspicion(self, peer: Hashable, request: Request, now: float) -> Suspicion | None:
        """Why the request goes alone from the start, if it does."""
        if now >= self._needed_until:
            return None
        if self._marks.get(_checksum(request), 0.0) > now:
            self._needed_until = now + _REMEMBERED_FOR
            return Suspicion.INPUT
        of_peer = self._marks.get(peer, 0.0) > now and self.under_way < _MOST
        return Suspicion.CONNECTION if of_peer else None

    def take_second_run(self, now: float) -> bool:
        regained = self._credit + _REGAINED_PER_SECOND * (now - self._credit_at)
        self._credit, self._credit_at = max(self._credit, min(regained, _ON_TRUST)), now
        if allowed := self._credit >= 1:
            self._credit -= 1
        return allowed

    def failed_alone(self, peer: Hashable, request: Request, now: float) -> None:
        # Connections may be shared through a pool, so a known input is the better mark.
        checksum = _checksum(request)
        known = self._marks.get(checksum, 0.0) > now
        for mark in [checksum] if known or not peer else [checksum, peer]:
            self._marks.pop(mark, None)
            self._marks[mark] = now + _REMEMBERED_FOR
        while len(self._marks) > _MOST_MARKS:
            del self._marks[next(iter(self._marks))]

    def served_alone(self, peer: Hashable, request: Request, was_victim: bool, now: float) -> None:
        self._marks.pop(peer, None)
        self._marks.pop(_checksum(request), None)
        if was_victim:
            self._credit = min(self._credit + _FOR_A_VICTIM, _MOST)
            self._needed_until = now + _REMEMBERED_FOR

    def served(self, seconds: float, now: float) -> None:
        """A call that took so long has succeeded."""
        self._served_until = now + _OTHERS_ARE_SERVED_FOR + 2 * seconds

    def charge(self, seconds: float, now: float) -> None:
        """For time that went into a failure."""
        if now < self._served_until:
            until = max(self._paused_until, now - _UNPACED) + _PAUSE_PER_SECOND * seconds
            self._paused_until = min(until, now + _LONGEST_PAUSE)

    def pause(self, deadline: float, now: float) -> float:
        """The seconds for which to delay an error. Its caller keeps half of its time."""
        return max(min(self._paused_until - now, (deadline - now) / 2), 0.0)


def _checksum(request: Request) -> int:
    value = 0
    for tensor in request.inputs:
        for chunk in tensor.chunks:
            value = zlib.crc32(chunk[:_CHECKED_BYTES], value)
    return zlib.crc32(repr(request.parameters).encode(), value)
