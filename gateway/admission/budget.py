"""Limits the bytes that requests hold in one worker. A body is claimed before it is read."""

from collections import defaultdict

from gateway.admission.entry import Priority
from gateway.config.settings import Limits
from gateway.errors import Overloaded

_SMALL = 256 * 1024
# How full the budget may get. Large uploads stop early, so that small and urgent ones still fit.
_SHARES = {Priority.HIGH: 1.0, Priority.NORMAL: 7 / 8, Priority.LOW: 1 / 2}
_ONE_MODEL = 3 / 4


class ByteBudget:
    """How much of `limits.max_queued_bytes` is in use."""

    def __init__(self) -> None:
        self.held = 0
        self.by_model: defaultdict[str, int] = defaultdict(int)


class ByteClaim:
    """One request's part of the budget."""

    def __init__(self, budget: ByteBudget, limits: Limits) -> None:
        self._budget = budget
        self._limits = limits
        self._priority = Priority.NORMAL
        self._model = ""
        self.size = 0

    def assign(self, model: str, priority: Priority) -> None:
        """Counts the claim against this model from now on. Raises if the model has no room."""
        if model == self._model and priority is self._priority:
            return
        if size := self.size:
            self.set(0)
        self._model, self._priority = model, priority
        if size:
            self.grow(size)

    def grow(self, size: int) -> None:
        """Raises if there is no room for `size` bytes. A lone request always has room."""
        budget, more = self._budget, size - self.size
        if more <= 0:
            return
        if budget.held > self.size:
            limit = self._limits.max_queued_bytes
            small = size <= _SMALL and self._priority < Priority.LOW
            room = limit * (1.0 if small else _SHARES[self._priority]) - budget.held
            if self._priority > Priority.HIGH and (self._model or not small):
                room = min(room, limit * _ONE_MODEL - budget.by_model[self._model])
            if more > room:
                raise Overloaded(
                    f"the gateway already holds {budget.held} bytes of requests, and has no room "
                    f"for {size} more (limits.max_queued_bytes); retry later",
                    reason="bytes",
                )
        self.set(size)

    def set(self, size: int) -> None:
        """Never refuses. It is for memory that is already in use, or has been freed."""
        if more := size - self.size:
            budget, self.size = self._budget, size
            budget.held += more
            budget.by_model[self._model] += more
