"""Finds the callers that hold bytes of the budget while they send or read slowly. No I/O."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from gateway.config.settings import Limits

# The rate is taken over a number of samples, not over a time. So a worker that stood still does
# not blame its callers.
_SAMPLES = 11
_SLOW_SECONDS = 30.0  # a caller is slow if it would take longer to move as much as it holds
# Slow callers that will finish keep this much of the budget. Otherwise, where all callers are
# slow, each would be dropped for the next and none would finish.
_KEPT_SHARE = 1 / 4
_KEPT_SECONDS = 120.0  # one caller may keep more than that share, if it finishes this soon


class Holder(Protocol):
    """What a transfer needs to know of its request's claim."""

    limits: Limits
    model: str
    tenant: str
    total: int
    reply: int

    def hold(self, size: int, reply: int) -> None: ...


@dataclass(eq=False, slots=True)
class Transfer:
    """A body that is arriving, or a reply that is being read."""

    claim: Holder
    moved: Callable[[], int]  # the bytes that the caller has sent or read so far
    drop: Callable[[], None]  # ends the request, and so frees its memory
    size: int = 0  # 0 if it is not known
    deadline: float = math.inf
    samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    hopeless: bool = False  # it has stopped, or will miss its deadline

    def seconds_left_if_slow(self, now: float) -> float | None:
        self.samples.append((now, moved := self.moved()))
        then, moved_then = self.samples[0]
        if len(self.samples) < _SAMPLES or now <= then:
            return None
        rate = (moved - moved_then) / (now - then)
        if rate * _SLOW_SECONDS >= self.claim.total:
            return None
        left = self.size - moved if self.size else self.claim.total
        seconds = left / rate if rate > 0 else math.inf
        self.hopeless = now + seconds >= self.deadline
        return seconds


class Transfers:
    def __init__(self) -> None:
        self._all: set[Transfer] = set()
        self.droppable: dict[Transfer, None] = {}  # in the order in which to drop them

    @contextlib.contextmanager
    def watch(self, transfer: Transfer) -> Iterator[None]:
        self._all.add(transfer)
        try:
            yield
        finally:
            self._remove(transfer)

    def _remove(self, transfer: Transfer) -> None:
        self._all.discard(transfer)
        self.droppable.pop(transfer, None)

    def drop(self, transfer: Transfer) -> None:
        self._remove(transfer)
        transfer.drop()
        transfer.claim.hold(0, 0)  # its memory is freed in the next turn of the event loop

    def measure(self, now: float) -> None:
        """Call it ten times a second."""
        slow = {t: left for t in self._all if (left := t.seconds_left_if_slow(now)) is not None}
        order = sorted(slow, key=lambda transfer: (transfer.hopeless, slow[transfer]), reverse=True)
        kept = 0
        while order and not order[-1].hopeless:
            claim = order[-1].claim
            fits = kept + claim.total <= claim.limits.max_queued_bytes * _KEPT_SHARE
            if not fits and (kept or slow[order[-1]] > _KEPT_SECONDS):
                break
            kept += order.pop().claim.total
        self.droppable = dict.fromkeys(order)
