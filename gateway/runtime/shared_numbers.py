"""Named blocks of floats that all of a gateway's workers read and write in place.

Writes take no lock. Two workers that add to one number in the same instant may lose one addition,
so these numbers are for shares and rates, and not for anything that must be exact.
"""

import fcntl
import hashlib
import itertools
import mmap
import os
from array import array
from collections.abc import Hashable, MutableSequence
from typing import Any, Protocol

from gateway.runtime.state_dir import SharedStateDir

MAX_WORKERS = 128
_NAMES = 2**18
_NUMBERS = 2**23  # 64 MiB, of which only the pages in use take room
_TRIES = 64


class Numbers(Protocol):
    row: int  # this worker's number, below MAX_WORKERS

    def block(self, size: int, *name: Hashable) -> MutableSequence[float]:
        """The same numbers for the same name, in every worker. They begin as zeros."""


class LocalNumbers:
    """For one process. Several of these that are given the same `blocks` act as workers."""

    def __init__(self, row: int = 0, blocks: dict[Hashable, Any] | None = None) -> None:
        self.row = row
        self._blocks = {} if blocks is None else blocks

    def block(self, size: int, *name: Hashable) -> MutableSequence[float]:
        block: MutableSequence[float] = self._blocks.setdefault(name, _zeros(size))
        return block


class SharedNumbers:
    def __init__(self, state_dir: SharedStateDir) -> None:
        free = next(n for n in itertools.count() if state_dir.try_lock(f"numbers-{n}"))
        self.row = free % MAX_WORKERS
        self._fd = os.open(state_dir.path("numbers"), os.O_CREAT | os.O_RDWR, 0o600)
        index_bytes = 8 * (2 * _NAMES + 1)  # each name's hash and offset, then the numbers in use
        os.ftruncate(self._fd, index_bytes + 8 * _NUMBERS)
        whole = memoryview(mmap.mmap(self._fd, 0))
        self._index = whole[:index_bytes].cast("Q")
        self._numbers: Any = whole[index_bytes:].cast("d")

    def close(self) -> None:
        os.close(self._fd)

    def block(self, size: int, *name: Hashable) -> MutableSequence[float]:
        """Once the file is full, a new name's numbers are this worker's own."""
        digest = hashlib.blake2b(repr(name).encode(), digest_size=8).digest()
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        try:
            offset = self._find(int.from_bytes(digest) | 1, size)
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
        return _zeros(size) if offset is None else self._numbers[offset : offset + size]

    def _find(self, key: int, size: int) -> int | None:
        index, used = self._index, self._index[-1]
        for step in range(_TRIES):
            at = 2 * ((key // 2 + step) % _NAMES)
            if not index[at] and used + size <= _NUMBERS:
                index[-1], index[at + 1], index[at] = used + size, used, key
            if index[at] == key:
                return index[at + 1]
        return None


def _zeros(size: int) -> MutableSequence[float]:
    return array("d", bytes(8 * size))
