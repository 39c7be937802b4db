"""Cuts a range of bytes into slots."""

import bisect

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Allocator:
    """First fit, which keeps the bytes in use few and warm in the cache."""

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

    def give_back(self, offset: int) -> None:
        start, end = self._slots.pop(bisect.bisect_left(self._slots, (offset, 0)))
        self.used -= end - start
