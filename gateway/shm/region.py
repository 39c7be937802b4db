"""One file of shared memory, mapped into this worker."""

import mmap
import os
from collections.abc import Sequence
from time import monotonic

import numpy as np

from gateway.protocol.tensor import Buffer
from gateway.shm.files import OwnedFile
from gateway.shm.slots import Allocator


class Region:
    def __init__(self, file: OwnedFile, size: int) -> None:
        # tmpfs reserves nothing for a file's length, and a write to a missing page is a SIGBUS.
        os.posix_fallocate(file.fd, 0, size)
        self.file = file
        self.name = file.name
        self.size = size
        self.slots = Allocator(size)
        self.retired = False
        self.last_used = monotonic()
        self.view = memoryview(mmap.mmap(file.fd, size))
        self._bytes = np.frombuffer(self.view, np.uint8)

    def write(self, offset: int, chunks: Sequence[Buffer]) -> None:
        for chunk in chunks:
            self._bytes[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
            offset += len(chunk)

    def clear(self, offset: int, size: int) -> None:
        self._bytes[offset : offset + size] = 0

    def copy(self, offset: int, size: int) -> Buffer:
        return self._bytes[offset : offset + size].copy().data
