"""The requests that callers have offered of late, and those that have yet to end. No I/O."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

WINDOW = 25  # seconds; a change of load has shown in full by then
UNREAD = -1  # in place of the rows of a request that has not been decoded
_SAMPLES = 64  # decoded requests of each size

Target = tuple[str, str]  # a model's name and version. Each is empty while it is not known
_Kind = tuple[Target, int, int]  # and the class of the body's size, and the rows
Rows = dict[Target, dict[int, float]]  # how many requests have each number of rows


@dataclass(slots=True)
class Offer:
    kind: _Kind
    second: dict[_Kind, int]  # the counts that hold it


class Offers:
    """A request counts from its arrival, so that a long queue hides nothing."""

    def __init__(self) -> None:
        self._seconds: dict[int, dict[_Kind, int]] = {}
        self._open = defaultdict[_Kind, int](int)
        # By a model's name and class of size: the rows of its last requests, and 0 for a bad one.
        self._decoded = defaultdict[str, dict[int, deque[int]]](dict)

    def begin(self, target: Target, size: int, rows: int, came: float) -> Offer:
        """`size` is that of the body. `end` must follow."""
        if (second := self._seconds.get(int(came))) is None:
            self._seconds = {at: n for at, n in self._seconds.items() if at + 1 > came - WINDOW}
            second = self._seconds[int(came)] = defaultdict(int)
        kind = target, _class_of(size), rows
        second[kind] += 1
        self._open[kind] += 1
        if rows != UNREAD:
            self._note_rows(kind)
        return Offer(kind, second)

    def amend(self, offer: Offer, target: Target, rows: int) -> None:
        """More is known of it now. It still counts once."""
        self.end(offer, counts=False)
        kind = offer.kind = target, offer.kind[1], rows
        offer.second[kind] += 1
        self._open[kind] += 1
        if rows != UNREAD:
            self._note_rows(kind)

    def end(self, offer: Offer, counts: bool = True) -> None:
        if left := self._open[kind := offer.kind] - 1:
            self._open[kind] = left
        else:
            del self._open[kind]
        if not counts:
            offer.second[kind] -= 1

    def note_malformed(self, name: str, size: int) -> None:
        """So that its like count for as little when they are refused unread."""
        self._note_rows(((name, ""), _class_of(size), 0))

    def forget(self, name: str) -> None:
        self._decoded.pop(name, None)

    def recent(self, now: float) -> Rows:
        """Those of the last WINDOW seconds."""
        counts = defaultdict[_Kind, float](float)
        for at, second in self._seconds.items():
            if (inside := min(at + 1 - (now - WINDOW), 1.0)) > 0:
                for kind, count in second.items():
                    counts[kind] += inside * count
        return self._by_rows(counts)

    def open(self) -> Rows:
        """Those that wait or run."""
        return self._by_rows(self._open)

    def _note_rows(self, kind: _Kind) -> None:
        (name, _), size, rows = kind
        if size not in (sizes := self._decoded[name]):
            sizes[size] = deque(maxlen=_SAMPLES)
        sizes[size].append(rows)

    def _by_rows(self, counts: Mapping[_Kind, float]) -> Rows:
        found: Rows = defaultdict(lambda: defaultdict(float))
        for (target, size, rows), count in _with_names(counts):
            for each, share in self._like(target[0], size) if rows == UNREAD else [(rows, 1.0)]:
                if each and count:
                    found[target][each] += share * count
        return dict(found)

    def _like(self, name: str, size: int) -> list[tuple[int, float]]:
        """An unread request is taken to be like the decoded ones that are nearest in size."""
        if not (sizes := self._decoded.get(name)):
            return [(1, 1.0)]
        if size:
            samples = [*sizes[min(sizes, key=lambda each: abs(each - size))]]
        else:
            samples = [rows for each in sizes.values() for rows in each]
        return [(rows, count / len(samples)) for rows, count in Counter(samples).items()]


def _with_names(counts: Mapping[_Kind, float]) -> Iterable[tuple[_Kind, float]]:
    """Shares out those that were refused before their body named a model, by the others' sizes."""
    named = {kind: count for kind, count in counts.items() if kind[0][0] and count}
    yield from named.items()
    for ((name, _), size, _), count in counts.items():
        if not name:
            alike = {kind: each for kind, each in named.items() if size in (0, kind[1])}
            total = sum(alike.values())
            yield from ((kind, count * each / total) for kind, each in alike.items())


def _class_of(size: int) -> int:
    """In steps of the square root of two."""
    return (size * size).bit_length()
