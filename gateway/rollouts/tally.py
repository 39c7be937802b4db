"""What a rollout's requests have shown. Tallies add up, over workers and gateways. No I/O."""

import math
from dataclasses import dataclass, field

MAX_IDS = 5

# Durations are counted in buckets. Bucket n ends at _SHORTEST * _GROWTH**n. Stores hold those
# numbers, so these two cannot change.
_SHORTEST, _GROWTH = 1e-5, 1.05
_PER_LOG = 1 / math.log(_GROWTH)

Durations = dict[int, int]  # how many fell into each bucket


def note(durations: Durations, seconds: float) -> None:
    bucket = math.ceil(math.log(seconds / _SHORTEST) * _PER_LOG) if seconds > _SHORTEST else 0
    durations[bucket] = durations.get(bucket, 0) + 1


def quantile(durations: Durations, share: float) -> float | None:
    """The seconds within which that share of them lies."""
    left = share * sum(durations.values())
    for bucket in sorted(durations):
        if (left := left - durations[bucket]) <= 0:
            return _SHORTEST * _GROWTH**bucket
    return None


def count_above(durations: Durations, seconds: float) -> int:
    """Only the buckets that lie wholly above count."""
    last = math.ceil(math.log(seconds / _SHORTEST) * _PER_LOG - 1e-6)
    return sum(count for bucket, count in durations.items() if bucket > last)


def _joined(ours: Durations, theirs: Durations) -> Durations:
    return ours | {bucket: count + ours.get(bucket, 0) for bucket, count in theirs.items()}


@dataclass(slots=True)
class Side:
    """The requests of `from`, or of `to`. Refusals for overload are not among them."""

    requests: int = 0
    errors: int = 0
    ran: Durations = field(default_factory=dict)  # in the model, without the wait for it
    cost: Durations = field(default_factory=dict)  # the request's own part of that, in a batch
    unanswered: Durations = field(default_factory=dict)  # in Triton, until the caller's time ended

    def __add__(self, other: "Side") -> "Side":
        return Side(
            self.requests + other.requests,
            self.errors + other.errors,
            _joined(self.ran, other.ran),
            _joined(self.cost, other.cost),
            _joined(self.unanswered, other.unanswered),
        )

    def add_time(self, ran: float, cost: float) -> None:
        note(self.ran, ran)
        note(self.cost, cost)


@dataclass(slots=True)
class Tally:
    old: Side = field(default_factory=Side)  # from
    new: Side = field(default_factory=Side)  # to
    compared: int = 0
    disagreed: int = 0
    dropped: int = 0  # shadows, for lack of spare capacity
    difference: str = ""  # how the latest one disagreed. It holds no value
    ids: list[str] = field(default_factory=list)  # the latest that disagreed and were captured

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.old + other.old,
            self.new + other.new,
            self.compared + other.compared,
            self.disagreed + other.disagreed,
            self.dropped + other.dropped,
            other.difference or self.difference,
            [*self.ids, *other.ids][-MAX_IDS:],
        )

    def __bool__(self) -> bool:
        return self != _EMPTY


_EMPTY = Tally()
