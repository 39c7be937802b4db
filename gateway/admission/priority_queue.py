"""The requests that wait for one model."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.context import Priority


class Outcome(Protocol):
    """A future, to be given a permit or a refusal."""

    def done(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, exception: BaseException, /) -> None: ...


@dataclass(eq=False, slots=True)
class QueueEntry:
    deadline: float
    priority: Priority = Priority.NORMAL
    cost: int = 1  # batch items
    replicas: Collection[str] | None = None  # None: any
    committed: bool = False  # part of it has run, so refusing it would waste that
    next_step: bool = False  # of a sequence that has begun
    probe: bool = False
    queued_at: float = 0.0
    outcome: Outcome | None = None


class Queue:
    """By priority, then oldest first.

    While callers keep giving up, the oldest are the next to leave, and would do so with their
    request inside Triton. So the order turns to newest first until that stops.
    """

    def __init__(self) -> None:
        self._levels: list[OrderedDict[QueueEntry, None]] = [OrderedDict() for _ in Priority]
        self._costs = [0] * len(Priority)
        self._length = 0
        self._giving_up = 0.0  # the recent share of waiters that left

    def __len__(self) -> int:
        return self._length

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._levels[entry.priority]

    def __iter__(self) -> Iterator[QueueEntry]:
        for level in self._levels:
            yield from reversed(level) if self.newest_first else level

    @property
    def newest_first(self) -> bool:
        return self._giving_up > 0.15

    def add(self, entry: QueueEntry) -> None:
        self._levels[entry.priority][entry] = None
        self._costs[entry.priority] += entry.cost
        self._length += 1

    def remove(self, entry: QueueEntry, gave_up: bool = False) -> None:
        del self._levels[entry.priority][entry]
        self._costs[entry.priority] -= entry.cost
        self._length -= 1
        self._giving_up += 0.1 * (gave_up - self._giving_up)

    def cost_ahead(self, priority: Priority) -> int:
        return sum(self._costs[: priority + (not self.newest_first)])

    def count_ahead(self, priority: Priority) -> int:
        return sum(map(len, self._levels[: priority + (not self.newest_first)]))

    def first_to_shed(self, for_priority: Priority) -> QueueEntry | None:
        for level in reversed(self._levels[for_priority + 1 :]):
            for entry in reversed(level):
                if not entry.committed:
                    return entry
        return None
