"""First-in, first-out queues in which a request waits until those before it have left."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Position:
    queues: "FifoQueues"
    group: str
    key: Hashable
    first: asyncio.Event = field(default_factory=asyncio.Event)

    def leave(self) -> None:
        """May be called more than once."""
        self.queues.remove(self)


class FifoQueues:
    """A queue exists only while somebody is in it."""

    def __init__(self) -> None:
        self.sizes = Counter[str]()  # of all the queues of a group together
        self._queues: dict[tuple[str, Hashable], OrderedDict[Position, None]] = {}

    def join(self, group: str = "", key: Hashable = None) -> Position:
        position = Position(self, group, key)
        queue = self._queues.setdefault((group, key), OrderedDict())
        if not queue:
            position.first.set()
        queue[position] = None
        self.sizes[group] += 1
        return position

    def remove(self, position: Position) -> None:
        queue = self._queues.get((position.group, position.key))
        if not queue or position not in queue:
            return
        del queue[position]
        self.sizes[position.group] -= 1
        if not self.sizes[position.group]:
            del self.sizes[position.group]
        if queue:
            next(iter(queue)).first.set()
        else:
            del self._queues[position.group, position.key]
