"""What a request's size says about how long the model takes over it. No I/O.

Sizes are kept in classes, since cost need not be a line: attention grows with the square of a text.
While all requests are of one class, each has the weight 1, and nothing here has any effect.
"""

from collections import deque
from dataclasses import dataclass, field

from gateway.admission.entry import QueueEntry

_KEPT = 12  # calls of each class
# A request gives way to later ones for so many times its own length, so that cheap ones pass.
_GIVES_WAY = 3.0
_TURN_EVERY = 8.0  # a costly class goes first again after so many times its length
_COSTLY = 2.0  # times the cheapest class


@dataclass(slots=True)
class _SizeClass:
    calls: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT))
    turn_at: float = 0.0
    _seconds: float = 0.0

    def record(self, seconds: float) -> None:
        self.calls.append(max(seconds, 1e-6))
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """A quick one, since the others include waits, and costlier requests in their batch."""
        self._seconds = self._seconds or sorted(self.calls)[len(self.calls) // 4]
        return self._seconds


class SizeCosts:
    def __init__(self) -> None:
        self._classes: dict[int, _SizeClass] = {}  # the first is the unit of weight

    def weigh(self, entry: QueueEntry, now: float) -> None:
        """Sets its weight, and when it is due."""
        if len(self._classes) < 2 or not entry.size:
            return
        key = _class_of(entry)
        if not (own := self._classes.get(key)):
            own = self._classes[min(self._classes, key=lambda other: abs(other - key))]
        entry.weight = own.seconds / next(iter(self._classes.values())).seconds
        cheapest = min([each.seconds for each in self._classes.values()])
        if own.seconds > _COSTLY * cheapest:
            entry.size_class, entry.gives_way = key, _GIVES_WAY * own.seconds / entry.callers
            if now > own.turn_at:
                own.turn_at, entry.gives_way = now + _TURN_EVERY * own.seconds, now - entry.deadline

    def record(self, entry: QueueEntry, seconds: float, now: float) -> None:
        if not (own := self._classes.get(key := _class_of(entry))):
            own = self._classes[key] = _SizeClass()
        own.record(seconds)
        if entry.gives_way > 0:
            own.turn_at = max(own.turn_at, now + (_TURN_EVERY - 1) * seconds)


def _class_of(entry: QueueEntry) -> int:
    """By the bytes of one item, in steps of the square root of two."""
    return ((entry.size // entry.cost) ** 2).bit_length()
