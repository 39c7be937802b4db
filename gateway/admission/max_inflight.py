"""`max_inflight`: one count of permits for all of a gateway's workers.

A permit is a lock on one byte of a file, so the kernel frees those of a killed worker. Workers
that are waiting say so in the same file, and the one whose request is first in line goes first.
"""

import fcntl
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gateway.tensors.tensor import Array

_SEATS = 256
_SEAT = np.dtype([("seen", "f8"), ("rank", "f8"), ("queued", "i8")])
_SEAT_LIFE = 0.5  # a worker that is frozen or dead must not hold up the line
_ORPHAN_WAIT = 2.0  # a killed worker's request may still be inside Triton
_SEARCH_EVERY = 0.1


class MaxInflight:
    def __init__(self, path: Path, size: int, clock: Callable[[], float]) -> None:
        self.size = size
        self._clock = clock
        self._fd = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        os.ftruncate(self._fd, _SEATS * _SEAT.itemsize + size)
        self._map = mmap.mmap(self._fd, 0)
        self._seats: Array = np.frombuffer(self._map, _SEAT, _SEATS)
        self._taken = np.frombuffer(self._map, np.uint8, size, self._seats.nbytes)
        self._own = next(worker for worker in range(_SEATS) if self._lock(size + worker))
        self._mine: set[int] = set()
        self._orphans: dict[int, float] = {}
        self._searched = 0.0

    def acquire(self, rank: float, reserve: int = 0) -> int | None:
        """A permit, unless those that are free are due to lower ranks or held in `reserve`."""
        now = self._clock()
        free = np.flatnonzero(self._taken == 0)
        ahead = int((self._others(now)["rank"] < rank).sum())
        if len(free) > ahead + reserve:
            for permit in free.tolist():
                if permit not in self._mine and self._lock(permit):
                    self._taken[permit] = 1
                    self._mine.add(permit)
                    return int(permit)
        if now - self._searched > _SEARCH_EVERY:
            self._recover_orphans(now)
        return None

    def release(self, permit: int) -> None:
        self._taken[permit] = 0
        self._mine.discard(permit)
        self._unlock(permit)

    def announce(self, rank: float, queued: int) -> None:
        """To be repeated for as long as this worker waits."""
        self._seats[self._own] = (self._clock() if queued else -np.inf, rank, queued)

    def queued_elsewhere(self) -> int:
        return int(self._others(self._clock())["queued"].sum())

    def close(self) -> None:
        self.announce(0, 0)
        # Now, and not when it is collected: to close any copy of a descriptor drops all of this
        # process's locks on the file, which may have been opened again by then.
        del self._seats, self._taken
        self._map.close()
        os.close(self._fd)

    def _others(self, now: float) -> Array:
        waiting = self._seats["seen"] > now - _SEAT_LIFE
        waiting[self._own] = False
        return np.compress(waiting, self._seats)

    def _recover_orphans(self, now: float) -> None:
        """A permit that is marked as taken, yet not locked, is a dead worker's."""
        self._searched = now
        for permit in np.flatnonzero(self._taken).tolist():
            if permit not in self._mine and self._lock(permit):
                if not self._taken[permit]:
                    self._orphans.pop(permit, None)
                elif now - self._orphans.setdefault(permit, now) >= _ORPHAN_WAIT:
                    self._taken[permit] = 0
                    del self._orphans[permit]
                self._unlock(permit)
            else:
                self._orphans.pop(permit, None)

    def _lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, byte)
