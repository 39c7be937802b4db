"""The bytes that requests may hold in one worker, claimed before they are read."""

from collections import defaultdict

from gateway.context import Priority
from gateway.errors import Overloaded

_SMALL = 256 * 1024
# Large uploads stop short of the whole, so that small and important requests still get in.
_SHARES = {Priority.HIGH: 1.0, Priority.NORMAL: 7 / 8, Priority.LOW: 1 / 2}
_ONE_MODEL = 3 / 4


class ByteBudget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.held = 0
        self.by_model: defaultdict[str, int] = defaultdict(int)


class ByteClaim:
    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._priority = Priority.NORMAL
        self._model = ""
        self.size = 0

    def assign(self, model: str, priority: Priority) -> None:
        """Raises if what it holds already is too much for that model."""
        if size := self.size:
            self.settle(0)
        self._model, self._priority = model, priority
        if size:
            self.grow(size)

    def grow(self, size: int) -> None:
        """Raises if there is no room. A lone request always has room."""
        budget, more = self._budget, size - self.size
        if more > 0 and budget.held > self.size:
            small = size <= _SMALL and self._priority < Priority.LOW
            room = budget.size * (1.0 if small else _SHARES[self._priority]) - budget.held
            if self._priority > Priority.HIGH and (self._model or not small):
                room = min(room, budget.size * _ONE_MODEL - budget.by_model[self._model])
            if more > room:
                raise Overloaded(
                    f"the gateway already holds {budget.held} bytes of requests, and has no room "
                    f"for {size} more (limits.max_queued_bytes); retry later",
                    reason="bytes",
                )
        self.settle(size)

    def settle(self, size: int) -> None:
        """Accounts for memory that is already in use."""
        self._budget.held += size - self.size
        self._budget.by_model[self._model] += size - self.size
        self.size = size
