"""Makes the failures of work that repeats visible, and lets the work go on."""

import asyncio
import logging
from collections import Counter
from time import monotonic
from types import TracebackType
from typing import NamedTuple
from weakref import WeakSet

from gateway.errors import SetupError

_KEEPS_FAILING = 3  # times in a row
_LOG_EVERY = 60.0

log = logging.getLogger("gateway")
failure_counts = Counter[str]()  # by name, since they were last reported
_failing: WeakSet["Supervised"] = WeakSet()


class Failure(NamedTuple):
    since: float
    error: str


class Supervised:
    """Run each step of a loop `with` this. It swallows, logs and counts an exception."""

    def __init__(self, name: str) -> None:
        self.name = name  # a label of the metrics
        self.in_a_row = 0
        self.failure = Failure(0.0, "")
        self._log_at = 0.0

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if error is None:
            if self.in_a_row:
                self._recovered()
            return False
        if not (isinstance(error, Exception) or _is_stray_cancellation(error)):
            return False
        now = monotonic()
        since = self.failure.since if self.in_a_row else now
        self.failure = Failure(since, f"{type(error).__name__}: {error}"[:500])
        self.in_a_row += 1
        failure_counts[self.name] += 1
        if self.in_a_row == _KEEPS_FAILING:
            _failing.add(self)
        if now >= self._log_at:
            self._log_at = now + _LOG_EVERY
            bug = None if isinstance(error, OSError | SetupError) else error
            text = 'the loop "%s" failed, and tries again: %s'
            log.error(text, self.name, self.failure.error, exc_info=bug)
        return True

    def _recovered(self) -> None:
        if self in _failing:
            _failing.remove(self)
            log.info('the loop "%s" works again', self.name)
        self.in_a_row = 0


def failing_loops() -> dict[str, Failure]:
    """Those of this process that keep failing, by name."""
    return {each.name: each.failure for each in _failing}


def _is_stray_cancellation(error: BaseException) -> bool:
    """gRPC raises one when its channel is closed, though nobody has cancelled the task."""
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return bool(task and not task.cancelling())
