"""How long an entry would wait in a model's queue, and whether it is refused for that. No I/O."""

import math
from collections.abc import Callable, Hashable
from typing import Protocol

from gateway.admission import refusals
from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.entry import Priority, QueueEntry
from gateway.admission.fair_queue import FairQueue
from gateway.admission.forecast import Forecast, forecast
from gateway.admission.placement import time_to_answer
from gateway.admission.priority_queue import PriorityQueue
from gateway.errors import Overloaded

_FORECAST_LASTS = 0.02
_MARGIN_ON_ARRIVAL = 1.15  # so that an entry that was let in is seldom refused later


class QueueView(Protocol):
    """What shedding reads of a ModelQueue."""

    model: str
    capacities: dict[str, ReplicaCapacity]
    waiting: PriorityQueue | FairQueue

    @property
    def capped(self) -> bool: ...

    def candidates(self, entry: QueueEntry) -> list[ReplicaCapacity]: ...


class Shedding:
    def __init__(
        self, queue: QueueView, clock: Callable[[], float], cpu_wait: Callable[[], float]
    ) -> None:
        self._queue = queue
        self._clock = clock
        self._cpu_wait = cpu_wait
        self._forecasts: dict[Hashable, Forecast] = {}  # by the replicas that they are for
        self._forecast_at = 0.0

    def max_wait(self, entry: QueueEntry) -> float:
        settings = entry.settings
        limit_ms = settings.for_model(self._queue.model).max_queue_ms or settings.max_queue_ms
        return limit_ms / 1000 if limit_ms else math.inf

    def waited_too_long(self, entry: QueueEntry) -> Overloaded:
        wait = self.forecast(entry).wait(*self.ahead_of(entry))
        return refusals.over_max_wait(self._queue.model, self.max_wait(entry), wait)

    def hopeless(self, now: float) -> list[tuple[QueueEntry, Overloaded]]:
        """The entries that were let in on no estimate, or on one that no longer holds."""
        ahead: dict[Hashable, tuple[int, float]] = {}  # entries and items, by their replicas
        longest: dict[Hashable, tuple[Forecast, float]] = {}  # spares most entries the full check
        hopeless = []
        for entry in self._queue.waiting:
            entries, items = ahead.get(entry.replicas, (0, 0))
            if (kind := (entry.replicas, entry.cost, entry.size_class)) not in longest:
                patient = QueueEntry(entry.settings, math.inf, cost=entry.cost, weight=entry.weight)
                answer = time_to_answer(patient, self._queue.candidates(entry), now, at_best=False)
                longest[kind] = self.forecast(entry), answer
            expected, answer = longest[kind]
            at_risk = now + expected.certain_wait(entries, items) + answer > entry.deadline > now
            if at_risk and not entry.committed:
                needed = self._needed(entry, entries, items, now)
                if now + needed > entry.deadline:
                    hopeless.append((entry, self.too_late(entry, needed, entries, items)))
                    continue
            ahead[entry.replicas] = entries + 1, items + entry.work
        return hopeless

    def forecast(self, entry: QueueEntry, entries: int = 0) -> Forecast:
        """For the replicas that the entry may go to, and for `entries` besides those that wait."""
        now = self._clock()
        if entries:
            return forecast(self._queue.candidates(entry), len(self._queue.waiting) + entries, now)
        if now - self._forecast_at > _FORECAST_LASTS:
            self._forecasts, self._forecast_at = {}, now
        if entry.replicas not in self._forecasts:
            self._forecasts[entry.replicas] = self.forecast(entry, 1)
        return self._forecasts[entry.replicas]

    def ahead_of(self, entry: QueueEntry) -> tuple[float, float]:
        """The entries and the batch items that would be served before a new one."""
        entries, items = self._queue.waiting.ahead_of(entry)
        # Other workers do not say what their deadlines are, so they are taken to be like ours.
        if self._queue.capped and entries and entry.priority >= Priority.NORMAL:
            caps = [capacity.cap for capacity in self._queue.capacities.values() if capacity.cap]
            entries *= 1 + max(cap.queued_elsewhere() for cap in caps) / len(self._queue.waiting)
        return entries, items

    def refuse_if_hopeless(self, entry: QueueEntry) -> None:
        """Raises if the queue is full, or if waiting in it would take the entry too long."""
        is_full = len(self._queue.waiting) >= entry.settings.limits.max_queued_requests
        if is_full and not self._queue.waiting.first_to_shed(entry):
            raise self.full(entry)
        now = self._clock()
        entry.queued_at = entry.queued_at or now
        if not (expected := self.forecast(entry)).measured:
            return
        # Most entries have time for the whole queue, and need no closer look.
        longest = expected.wait(0, self._queue.waiting.cost + entry.work) + self._cpu_wait()
        for capacity in self._queue.capacities.values():
            longest += capacity.latency.bound
        has_time = 2 * longest < min(entry.deadline - now, self.max_wait(entry))
        if has_time and not expected.per_entry:
            return
        entries, items = self.ahead_of(entry)
        if (wait := expected.wait(entries + 1, items + entry.work)) > self.max_wait(entry):
            raise refusals.over_max_wait(self._queue.model, self.max_wait(entry), wait)
        needed = self._needed(entry, entries, items, now)
        needed = needed * (_MARGIN_ON_ARRIVAL if entries else 1) + self._cpu_wait()
        if now + needed > entry.deadline:
            raise self.too_late(entry, needed, entries, items)

    def _needed(self, entry: QueueEntry, entries: float, items: float, now: float) -> float:
        """The seconds until the entry is answered, behind so many others."""
        wait = self.forecast(entry).certain_wait(entries, items)
        return wait + time_to_answer(entry, self._queue.candidates(entry), now, at_best=not entries)

    def too_late(
        self, entry: QueueEntry, needed: float, entries: float, items: float
    ) -> Overloaded:
        expected, left = self.forecast(entry), entry.deadline - self._clock()
        wait, certain = expected.wait(entries, items), expected.certain_wait(entries, items)
        fit = expected.entries_within(left - (needed - certain), entry.work)
        return refusals.too_late(
            self._queue.model, needed - certain + wait, left, wait, entries, fit
        )

    def full(self, entry: QueueEntry) -> Overloaded:
        everything = self.ahead_of(QueueEntry(entry.settings, math.inf, tenant=entry.tenant))
        wait = self.forecast(entry).wait(*everything)
        return refusals.queue_full(self._queue.model, len(self._queue.waiting), wait)
