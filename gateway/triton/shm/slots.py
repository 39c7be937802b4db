"""Allocates slots within one region."""

import bisect

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Allocator:
    """First fit. It reuses the lowest addresses, which are likely to be in the CPU's cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._slots: list[tuple[int, int]] = []

    def take(self, size: int) -> int | None:
        size = aligned(max(size, 1))
        start = 0
        for index, (next_start, next_end) in enumerate([*self._slots, (self.size, self.size)]):
            if next_start - start >= size:
                self._slots.insert(index, (start, start + size))
                self.used += size
                return start
            start = next_end
        return None

    def free(self, offset: int) -> None:
        start, end = self._slots.pop(bisect.bisect_left(self._slots, (offset, 0)))
        self.used -= end - start
