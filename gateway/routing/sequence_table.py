"""Finds the replica that a sequence lives on.

Rendezvous hashing gives every worker and gateway the same order of replicas, with no shared
state. But hashing cannot tell a sequence from an unfinished older one that has the same id on
another replica. So the workers of one gateway also record where each sequence was last seen.
"""

import hashlib
import mmap
import os
import struct
from collections.abc import Iterable
from pathlib import Path

_ENTRIES = 65536  # a sequence whose entry is overwritten is still found by hashing
_ENTRY = struct.Struct("<QQd")  # sequence, replica, expiry


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def ranked(sequence_id: object, addresses: Iterable[str]) -> list[str]:
    return sorted(addresses, key=lambda address: _hash(sequence_id, address))


class SequenceTable:
    def __init__(self, path: Path) -> None:
        fd = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        os.ftruncate(fd, _ENTRIES * _ENTRY.size)
        self._table = mmap.mmap(fd, 0)
        os.close(fd)

    def record(self, model: str, sequence_id: object, address: str, expiry: float) -> None:
        key = _hash(model, sequence_id)
        _ENTRY.pack_into(self._table, key % _ENTRIES * _ENTRY.size, key, _hash(address), expiry)

    def find(
        self, model: str, sequence_id: object, addresses: Iterable[str], now: float
    ) -> str | None:
        """The address, "" if its replica is not among `addresses`, or None if it is unknown."""
        key = _hash(model, sequence_id)
        found, replica, expiry = _ENTRY.unpack_from(self._table, key % _ENTRIES * _ENTRY.size)
        if found != key or expiry < now:
            return None
        return next((address for address in addresses if _hash(address) == replica), "")
