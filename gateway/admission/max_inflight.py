"""`max_inflight`: one count of permits, shared by all of a gateway's workers.

A permit is a lock between processes, so the kernel frees the permits of a killed worker.
Workers that wait for a permit say so in shared numbers. The one with the lowest rank goes first.
The permits of a killed worker come back after a moment, even if its requests run on.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gateway.config.settings import MAX_INFLIGHT
from gateway.runtime.shared_numbers import MAX_WORKERS, SharedNumbers
from gateway.tensors.tensor import Array

_WAITER = np.dtype([("seen", "f8"), ("rank", "f8"), ("queued", "i8")])
_WAITER_EXPIRES = 0.5  # so that a frozen or dead worker does not hold up the others
_ORPHAN_WAIT = 2.0  # a killed worker's request may still be inside Triton
_SEARCH_EVERY = 0.1


class MaxInflight:
    def __init__(self, numbers: SharedNumbers, address: str, name: str, size: int) -> None:
        self.size = size  # may be changed: the block has room for the largest
        room = (MAX_WORKERS * _WAITER.itemsize + MAX_INFLIGHT) // 8
        self._block, self._locks = numbers.block_with_locks(room, "max_inflight", address, name)
        self._waiters: Array = np.frombuffer(self._block, _WAITER, MAX_WORKERS)
        self._taken = np.frombuffer(self._block, np.bool_, MAX_INFLIGHT, self._waiters.nbytes)
        self._own_row = numbers.row
        self._held: dict[Hashable, int] = {}  # this worker's permits, by holder
        self._mine: set[int] = set()
        self._orphans: dict[int, float] = {}  # permits of dead workers, and when each was found
        self._searched_at = 0.0

    def acquire(self, holder: Hashable, rank: float, now: float, reserve: int = 0) -> bool:
        """Takes a permit, but leaves one for each worker of a lower rank, and `reserve` more."""
        ahead = int((self._other_waiters(now)["rank"] < rank).sum())
        if self.size - np.count_nonzero(self._taken) > ahead + reserve:
            for permit in np.flatnonzero(~self._taken[: self.size]).tolist():
                if permit not in self._mine and self._locks.try_lock(permit):
                    self._taken[permit] = True
                    self._held[holder] = permit
                    self._mine.add(permit)
                    return True
        if now - self._searched_at > _SEARCH_EVERY:
            self._recover_orphans(now)
        return False

    def release(self, holder: Hashable) -> None:
        """A holder that was admitted before `max_inflight` was set has nothing to give back."""
        if (permit := self._held.pop(holder, None)) is not None:
            self._taken[permit] = False
            self._mine.discard(permit)
            self._locks.unlock(permit)

    def release_where(self, test: Callable[[Any], bool]) -> None:
        for holder in list(filter(test, self._held)):
            self.release(holder)

    def announce(self, rank: float, queued: int, now: float) -> None:
        """Tells the other workers that this one waits. It must be repeated while that lasts."""
        self._waiters[self._own_row] = (now if queued else -np.inf, rank, queued)

    @property
    def full(self) -> bool:
        return bool(np.count_nonzero(self._taken) >= self.size)

    def queued_elsewhere(self, now: float) -> int:
        return int(self._other_waiters(now)["queued"].sum())

    def close(self) -> None:
        self.announce(0, 0, 0)
        for holder in list(self._held):
            self.release(holder)

    def _other_waiters(self, now: float) -> Array:
        waiting = self._waiters["seen"] > now - _WAITER_EXPIRES
        waiting[self._own_row] = False
        return np.compress(waiting, self._waiters)

    def _recover_orphans(self, now: float) -> None:
        """A permit that is marked as taken, but is not locked, belongs to a dead worker."""
        self._searched_at = now
        # numpy counts, and then fills. A permit taken in between would overrun its result.
        for permit in np.flatnonzero(self._taken.copy()).tolist():
            if permit not in self._mine and self._locks.try_lock(permit):
                if not self._taken[permit]:
                    self._orphans.pop(permit, None)
                elif now - self._orphans.setdefault(permit, now) >= _ORPHAN_WAIT:
                    self._taken[permit] = False
                    del self._orphans[permit]
                self._locks.unlock(permit)
            else:
                self._orphans.pop(permit, None)
