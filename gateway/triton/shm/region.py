"""One file of shared memory, mapped into this worker."""

import mmap
import os
from collections.abc import Sequence
from time import monotonic

import numpy as np

from gateway.tensors.tensor import Buffer
from gateway.triton.shm.files import OwnedFile
from gateway.triton.shm.slots import Allocator


class Region:
    def __init__(self, file: OwnedFile, size: int) -> None:
        # Reserve the pages now. tmpfs allocates them lazily, so once it is full a write to the map
        # would kill the worker with SIGBUS.
        os.posix_fallocate(file.fd, 0, size)
        self.file = file
        self.name = file.name
        self.size = size
        self.slots = Allocator(size)
        self.retired = False
        self.last_used = monotonic()
        self.view = memoryview(mmap.mmap(file.fd, size))
        self._bytes = np.frombuffer(self.view, np.uint8)

    def remove(self) -> None:
        self.file.remove()
        # Unmap now, because an old exception's traceback may keep this object alive for a while.
        del self.view, self._bytes

    def write(self, offset: int, size: int, chunks: Sequence[Buffer]) -> None:
        """Raises ValueError rather than write past `size`, into another caller's slot."""
        room = self._bytes[offset : offset + size]
        if sum(map(len, chunks)) != len(room):
            raise ValueError("the tensor does not match its place")
        for chunk in chunks:
            room[: len(chunk)] = np.frombuffer(chunk, np.uint8)
            room = room[len(chunk) :]

    def clear(self, offset: int, size: int) -> None:
        self._bytes[offset : offset + size] = 0

    def copy(self, offset: int, size: int) -> Buffer:
        return self._bytes[offset : offset + size].copy().data
