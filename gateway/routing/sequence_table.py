"""Where each open sequence is, for all of a gateway's workers.

Rendezvous hashing gives every worker and gateway the same order of replicas, with no shared
state. But hashing cannot tell a sequence from an unfinished older one that has the same id
elsewhere. So the workers of one gateway also record where each sequence was last seen.
"""

import hashlib
import struct
from collections.abc import Iterable
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from gateway.runtime.shared_numbers import SharedNumbers

# A sequence takes any free entry of its bucket. With 50,000 open ones, all buckets have room.
_BUCKETS, _WAYS = 2048, 64
_ENTRY = struct.Struct("<QQQdd")
_FIELDS = np.dtype(
    [("key", "<u8"), ("model", "<u8"), ("place", "<u8"), ("until", "<f8"), ("as_of", "<f8")]
)


class Seen(NamedTuple):
    model: int  # the digest of its name
    place: int
    until: float


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def ranked(sequence_id: object, addresses: Iterable[str]) -> list[str]:
    return sorted(addresses, key=lambda address: digest(sequence_id, address))


ENDED = Seen(0, 0, 0.0)


class SequenceTable:
    """An open sequence never loses its entry. A new one that finds no room is not recorded."""

    def __init__(self, numbers: SharedNumbers, name: str) -> None:
        size = _BUCKETS * _WAYS * _ENTRY.size // 8
        self._table, self._locks = numbers.block_with_locks(size + 1, name)
        self._entries: Any = np.frombuffer(self._table, _FIELDS, _BUCKETS * _WAYS)
        self._overflows_until = self._table[size:]

    def record(self, sequence: object, seen: Seen, as_of: float) -> None:
        """`as_of` is the time of the step, so that a late answer does not undo a later step."""
        key = digest(sequence)
        with self._locks.hold():
            if (index := self._index(key)) is None:
                first = key % _BUCKETS * _WAYS
                index = first + int(self._entries["until"][first : first + _WAYS].argmin())
                if self._entries["until"][index] > monotonic():
                    self._overflows_until[0] = max(self._overflows_until[0], seen.until)
                    return
            elif self._entries["as_of"][index] > as_of:
                return
            _ENTRY.pack_into(self._table, index * _ENTRY.size, key, *seen, as_of)

    def find(self, sequence: object) -> Seen | None:
        key = digest(sequence)
        with self._locks.hold():  # or a write could show half done
            if (index := self._index(key)) is None:
                return None
            seen = Seen(*_ENTRY.unpack_from(self._table, index * _ENTRY.size)[1:4])
        return seen if seen.until > monotonic() else None

    def with_open_sequences(self, names: Iterable[str]) -> set[str]:
        """All of these models, while a sequence that found no room may be open."""
        now, given = monotonic(), set(names)
        if not given or self._overflows_until[0] > now:
            return given
        with self._locks.hold():
            found = set(self._entries["model"][self._entries["until"] > now].tolist())
        return {name for name in given if digest(name) in found}

    def _index(self, key: int) -> int | None:
        first = key % _BUCKETS * _WAYS
        keys = self._entries["key"][first : first + _WAYS].tolist()
        return first + keys.index(key) if key in keys else None


def open_sequences(numbers: SharedNumbers) -> SequenceTable:
    """The replica of each sequence, by the key of its model and its id in Triton."""
    return SequenceTable(numbers, "sequences")
