"""The store's document for one rollout's name. No I/O.

It has an entry for each key, since gateways do not all get a new config at the same moment.
tests/compatibility/stored/store-1/ has a sample, which every later release must open.
"""

import hashlib
import re
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from gateway.rollouts.standing import Standing
from gateway.rollouts.tally import Tally
from gateway.store.documents import Document

_SEEN_EVERY, _GONE_AFTER = 10.0, 30.0
# Far above all that a gateway writes, and low enough to compute with.
_MOST_COUNT, _LAST_BUCKET, _LAST_TIME = 2**62, 1000, 1e11
_SURROGATE = re.compile("[\ud800-\udfff]")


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
    stored = _STORED.validate_python(document) if document else Stored(name)
    if not all(map(_is_possible, stored.rollouts.values())):
        raise ValueError("no gateway writes such figures")
    return stored


def _is_possible(entry: Entry) -> bool:
    """Other figures would break the judge, and with it /status and /metrics."""
    standing = entry.standing
    tallies = standing.tally, standing.shadowed or Tally()
    sides = [standing.earlier, *(side for t in tallies for side in (t.old, t.new))]
    durations = [each for side in sides for each in (side.ran, side.cost, side.unanswered)]
    buckets = [item for each in durations for item in each.items()]
    texts = [standing.reason, *(text for each in tallies for text in (each.difference, *each.ids))]
    return (
        0 <= standing.stage <= 100
        and not any(map(_SURROGATE.search, texts))
        and all(0 <= time < _LAST_TIME for time in (standing.since, *entry.gateways.values()))
        and all(0 <= each.disagreed <= each.compared < _MOST_COUNT for each in tallies)
        and all(0 <= each.dropped < _MOST_COUNT for each in tallies)
        and all(0 <= each.errors <= each.requests < _MOST_COUNT for each in sides)
        and all(0 <= at <= _LAST_BUCKET and 0 <= count < _MOST_COUNT for at, count in buckets)
    )


def dump(stored: Stored) -> Document:
    document: Document = _STORED.dump_python(stored, mode="json")
    return document
