"""The store's document for one rollout's name. No I/O.

It has an entry for each key, since gateways do not all get a new config at the same moment.
tests/rollouts/stored.json is a sample, which every later release must open.
"""

import hashlib
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from gateway.rollouts.standing import Standing
from gateway.store.documents import Document

_SEEN_EVERY, _GONE_AFTER = 10.0, 30.0


@dataclass(slots=True)
class Entry:
    standing: Standing
    gateways: dict[str, float] = field(default_factory=dict)  # when each was last seen


@dataclass(slots=True)
class Stored:
    name: str
    rollouts: dict[str, Entry] = field(default_factory=dict)  # by key

    def visit(self, key: str, gateway: str, now: float) -> Entry:
        """Another key's entry goes once no gateway has it, so to come back to it begins anew."""
        entry = self.rollouts.setdefault(key, Entry(Standing(since=now)))
        if abs(now - entry.gateways.get(gateway, -_SEEN_EVERY)) >= _SEEN_EVERY:
            entry.gateways[gateway] = now
        for each in self.rollouts.values():
            each.gateways = {
                other: seen
                for other, seen in each.gateways.items()
                if now - seen < _GONE_AFTER and (each is entry or other != gateway)
            }
        self.rollouts = {key: each for key, each in self.rollouts.items() if each.gateways}
        return entry


_STORED = TypeAdapter(Stored)


def document_name(name: str) -> str:
    """A rollout's name may hold any character, and a file's may not."""
    return f"rollout-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def parse(name: str, document: Document) -> Stored:
    """Raises ValueError."""
    return _STORED.validate_python(document) if document else Stored(name)


def dump(stored: Stored) -> Document:
    document: Document = _STORED.dump_python(stored, mode="json")
    return document
