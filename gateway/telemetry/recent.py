"""The traffic of the last five minutes, for the status page. No I/O.

Workers gather their requests in `TrafficCounts`. The coordinator adds those to `RecentTraffic`.
"""

import enum
import functools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gateway.tensors.tensor import Array

STEP, STEPS = 10, 30  # the seconds in a step of the history, and the number of steps
LAST_SECONDS = 10  # these are also kept one by one, for current rates
MINUTE = 60 // STEP + 1  # steps, of which the last has only begun; latencies are kept so long
MAX_SERIES = 4096
ANY_TENANT = "*"  # for what is true of a model, whoever called it
# The upper ends of the latency buckets, from 0.2 ms to about 10 minutes.
GROWTH = 1.17
BOUNDS = tuple(0.0002 * GROWTH**n for n in range(96))


class Series(NamedTuple):
    tenant: str
    alias: str  # empty unless an alias chose the model
    model: str
    version: str


class Count(enum.IntEnum):
    REQUESTS = 0
    ERRORS = 1
    REFUSALS = 2
    INVALID = 3  # the caller's own mistakes
    MODEL_SECONDS = 4
    USED_SHM = 5
    RATE_LIMITED = 6  # among the refusals
    TIMED = 7  # the requests whose latency counts
    LATENCY = 8  # its sum, in seconds


_COUNTED_AS = {
    **dict.fromkeys(["ok", "cancelled"]),
    **dict.fromkeys(["overloaded", "rate_limited"], Count.REFUSALS),
    **dict.fromkeys(["invalid_request", "not_found", "too_large", "slow_body"], Count.INVALID),
    "context_length_exceeded": Count.INVALID,
    **dict.fromkeys(["unauthorized", "forbidden"], Count.INVALID),
}
_TIMED = ("ok", "deadline_exceeded")  # quick failures would hide slow answers
_bucket = functools.partial(bisect_left, BOUNDS[:-1])


class _Ring:
    """Numbers by period, row and column. A new period takes the place of the oldest."""

    def __init__(self, period: int, length: int, width: int) -> None:
        self._period, self._length = period, length
        self._stamps = [-1] * length  # the period that each place holds
        self._array = np.zeros((length, MAX_SERIES, width), np.float32)

    def add(self, now: float, rows: int, row: int, amounts: Mapping[int, float]) -> None:
        cells = self._array[self._place(now, rows), row]
        for column, amount in amounts.items():
            cells[column] += amount

    def _place(self, now: float, rows: int) -> int:
        period = int(now // self._period)
        if self._stamps[place := period % self._length] != period:
            self._array[place, :rows] = 0
            self._stamps[place] = period
        return place

    def read(self, now: float, rows: list[int]) -> Array:
        """A copy, by row, period and column. The current period is the last."""
        found = np.zeros((len(rows), self._length, self._array.shape[2]), np.float32)
        for n, numbers in self._periods(now, rows):
            found[:, n] = numbers
        return found

    def total(self, now: float, rows: list[int]) -> Array:
        found = np.zeros((len(rows), self._array.shape[2]), np.float32)
        for _, numbers in self._periods(now, rows):
            found += numbers
        return found

    def _periods(self, now: float, rows: list[int]) -> Iterator[tuple[int, Array]]:
        index, first = np.array(rows, np.intp), int(now // self._period) - self._length + 1
        for n, period in enumerate(range(first, first + self._length)):
            if self._stamps[place := period % self._length] == period:
                yield n, self._array[place].take(index, axis=0)


@dataclass(frozen=True, slots=True)
class Traffic:
    """Each array has a row for each series."""

    series: list[Series]
    steps: Array  # by step, with the current one last, and by Count
    rates: Array  # by Count: how many a second, lately
    latencies: Array  # by bucket, over the last minute
    complete: bool  # false if the table has been too small, or is a new coordinator's


Additions = dict[Series, tuple[dict[int, float], Counter[int]]]  # by Count, and by bucket


class TrafficCounts:
    def __init__(self) -> None:
        self._pending: Additions = defaultdict(lambda: (defaultdict(float), Counter()))

    def add(self, series: Series, count: Count, amount: float) -> None:
        self._pending[series][0][count] += amount

    def add_requests(self, series: Series, code: str, durations: list[float]) -> None:
        counts, buckets = self._pending[series]
        counts[Count.REQUESTS] += len(durations)
        if count := _COUNTED_AS.get(code, Count.ERRORS):
            counts[count] += len(durations)
        if code == "rate_limited":
            counts[Count.RATE_LIMITED] += len(durations)
        if code in _TIMED:
            counts[Count.TIMED] += len(durations)
            counts[Count.LATENCY] += sum(durations)
            buckets.update(map(_bucket, durations))

    def take(self) -> Additions:
        taken = dict(self._pending)
        self._pending.clear()
        return taken


class RecentTraffic:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.gap_at: float | None = None  # when traffic last went uncounted
        self._clock = clock
        self._steps = _Ring(STEP, STEPS, len(Count))
        self._seconds = _Ring(1, LAST_SECONDS, len(Count))
        self._latencies = _Ring(STEP, MINUTE, len(BOUNDS))
        self._rows: dict[Series, int] = {}
        self._full_until = 0.0

    def add(self, additions: Additions) -> None:
        now = self._clock()
        if new := [series for series in additions if series not in self._rows]:
            self._add_rows(new, additions, now)
        for series, (counts, buckets) in additions.items():
            if (row := self._rows.get(series)) is not None:
                self._steps.add(now, len(self._rows), row, counts)
                self._seconds.add(now, len(self._rows), row, counts)
                self._latencies.add(now, len(self._rows), row, buckets)

    def _add_rows(self, new: list[Series], in_use: Additions, now: float) -> None:
        """Once all rows are taken, those with no traffic left in them are used again."""
        while new and len(self._rows) < MAX_SERIES:
            self._rows[new.pop()] = len(self._rows)
        if new and now >= self._full_until:
            used = self._steps.read(now, list(range(MAX_SERIES))).any(axis=(1, 2))
            for series, row in list(self._rows.items()):
                if new and not used[row] and series not in in_use:
                    self._rows[new.pop()] = self._rows.pop(series)
            self._full_until = now + STEP * bool(new)
        if new:
            self.gap_at = now

    def read(self, tenant: str | None) -> Traffic:
        """One tenant's traffic, or everyone's."""
        now = self._clock()
        series = [each for each in self._rows if not tenant or each.tenant in (tenant, ANY_TENANT)]
        steps = self._steps.read(now, [self._rows[each] for each in series])
        active = np.flatnonzero(steps.any(axis=(1, 2)))
        series = [series[n] for n in active]
        rows = [self._rows[each] for each in series]
        rates = self._seconds.total(now, rows) / (LAST_SECONDS - 1 + now % 1)
        complete = self.gap_at is None or now - self.gap_at > STEP * STEPS
        return Traffic(series, steps[active], rates, self._latencies.total(now, rows), complete)


def unknown_traffic() -> Traffic:
    return replace(RecentTraffic(lambda: 0.0).read(None), complete=False)
