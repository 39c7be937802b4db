"""Named blocks of floats that all of a gateway's processes read and write in place.

They hold what single requests change, for which a message would be too slow. Writes take no lock.
Two workers that add to one number in the same instant may lose one addition. So what must be exact
also uses the block's `Locks`.
"""

import contextlib
import fcntl
import hashlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterator, MutableSequence
from typing import Any, Protocol

import numpy as np

from gateway.runtime.supervised import Supervised

MAX_WORKERS = 128
_SEATS = 2048  # one for each process
_BLOCKS = 2**17
_NUMBERS = 2**25  # 256 MiB, of which only the pages in use take memory
_COUNTS = np.dtype([("seats", "i8"), ("blocks", "i8"), ("numbers", "i8")])
_ENTRY = np.dtype([("key", "u8"), ("start", "i8"), ("size", "i8")])
_HOLDERS_AT = _COUNTS.itemsize + _BLOCKS * _ENTRY.itemsize
_NUMBERS_AT = _HOLDERS_AT + _SEATS * _BLOCKS


class Numbers(Protocol):
    row: int  # this worker's number, below MAX_WORKERS

    def block(self, size: int, *name: Hashable) -> MutableSequence[float]:
        """The same numbers for the same name, in every worker. They begin as zeros."""


class Locks:
    """Numbered locks between processes. The kernel frees those of one that dies."""

    def __init__(self, fd: int, first: int) -> None:
        self._fd, self._first = fd, first

    def try_lock(self, number: int) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._first + number)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, number: int) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._first + number)

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Waits for the first. Never await inside it, as other event loops wait for its end."""
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, self._first)
        try:
            yield
        finally:
            self.unlock(0)


def new_table() -> int:
    """A descriptor of memory that is in no folder, and lasts while any process has it."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("triton-gateway")
    else:
        fd, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(fd, _NUMBERS_AT + 8 * _NUMBERS)
    return fd


class SharedNumbers:
    """One for each process. A block is used for another name once no process refers to it."""

    def __init__(self, fd: int) -> None:
        self._fd, self._locks, whole = fd, Locks(fd, 0), mmap.mmap(fd, 0)
        self._counts: Any = np.frombuffer(whole, _COUNTS, 1)[0]
        self._entries: Any = np.frombuffer(whole, _ENTRY, _BLOCKS, _COUNTS.itemsize)
        holders = np.frombuffer(whole, np.bool_, _SEATS * _BLOCKS, _HOLDERS_AT)
        self._holders = holders.reshape(_SEATS, _BLOCKS)
        self._numbers: Any = memoryview(whole)[_NUMBERS_AT:].cast("d")
        self._views = weakref.WeakValueDictionary[int, Any]()  # by entry
        self._room = Supervised("shared counters")
        self._seat = next(n for n in range(_SEATS) if self._locks.try_lock(1 + n))
        self.row = self._seat % MAX_WORKERS
        with self._locks.hold():
            self._counts["seats"] = max(self._counts["seats"], self._seat + 1)
            self._holders[self._seat, : self._counts["blocks"]] = False  # of one that has died

    def block(self, size: int, *name: Hashable) -> Any:
        return self.block_with_locks(size, *name)[0]

    def block_with_locks(self, size: int, *name: Hashable) -> tuple[Any, Locks]:
        """There is a lock for each byte. Keep the block itself: a slice of it does not count."""
        key = int.from_bytes(hashlib.blake2b(repr((size, name)).encode(), digest_size=8).digest())
        with self._room, self._locks.hold():
            entry = self._find(np.uint64(key), size)
            start = int(self._entries["start"][entry])
            if (view := self._views.get(entry)) is None:
                view = self._views[entry] = self._numbers[start : start + size]
                self._holders[self._seat, entry] = True
                weakref.finalize(view, self._holders.__setitem__, (self._seat, entry), False)
            return view, Locks(self._fd, _NUMBERS_AT + 8 * start)
        # The table is full. That has been reported, and these numbers are this process's own.
        return memoryview(bytearray(8 * size)).cast("d"), Locks(self._fd, (1 + self._seat) << 40)

    def _find(self, key: np.uint64, size: int) -> int:
        seats, blocks, numbers = self._counts.item()
        entries = self._entries[:blocks]
        if (found := entries["key"] == key).any():
            return int(found.argmax())
        if (free := (entries["size"] == size) & ~self._holders[:seats, :blocks].any(axis=0)).any():
            start = entries["start"][entry := int(free.argmax())]
            np.asarray(self._numbers[start : start + size]).fill(0)
            entries["key"][entry] = key
            return entry
        if blocks == _BLOCKS or numbers + size > _NUMBERS:
            raise OSError("the table is full, so new limits count in each worker by itself")
        self._entries[blocks] = key, numbers, size
        self._counts["numbers"], self._counts["blocks"] = numbers + size, blocks + 1
        return int(blocks)
