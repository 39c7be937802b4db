"""The traffic of the last five minutes, in a table that all workers add to. For the status page.

Each row is a `Series`. A worker gathers its requests, and adds them in bulk under a file lock. It
never waits for that lock, and does nothing while it has no requests. Readers take no lock.
"""

import enum
import fcntl
import functools
import math
import mmap
import os
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gateway.runtime.locks import try_flock
from gateway.runtime.state_dir import SharedStateDir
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
    **dict.fromkeys(["unauthorized", "forbidden"], Count.INVALID),
}
_TIMED = ("ok", "deadline_exceeded")  # quick failures would hide slow answers
_bucket = functools.partial(bisect_left, BOUNDS[:-1])


class _Ring:
    """Numbers by period, row and column. A new period takes the place of the oldest."""

    def __init__(self, memory: Callable[[int], Any], period: int, length: int, width: int) -> None:
        self._period, self._length = period, length
        self._stamps = memory(8 * length).cast("q")  # the period that each place holds
        self.cells = memory(4 * length * MAX_SERIES * width).cast("f", (length, MAX_SERIES, width))
        self._array = np.asarray(self.cells)

    def place(self, now: float, rows: int) -> int:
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
    complete: bool  # false if the table has been too small


class RecentTraffic:
    def __init__(self, state_dir: SharedStateDir, clock: Callable[[], float]) -> None:
        self._state_dir, self._clock = state_dir, clock
        self._fd = os.open(state_dir.path("recent"), os.O_CREAT | os.O_RDWR, 0o600)
        self._mapped = 0
        self._header = self._map(16).cast("d")  # when the rows last changed, and last ran out
        self._steps = _Ring(self._map, STEP, STEPS, len(Count))
        self._seconds = _Ring(self._map, 1, LAST_SECONDS, len(Count))
        self._latencies = _Ring(self._map, STEP, MINUTE, len(BOUNDS))
        self._rows: dict[Series, int] = {}
        self._rows_changed_at = 0.0
        self._pending_counts: defaultdict[Series, defaultdict[int, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._pending_buckets: defaultdict[Series, Counter[int]] = defaultdict(Counter)

    def _map(self, size: int) -> memoryview:
        """The next part of the file. Only the pages in use take room."""
        start = self._mapped
        self._mapped += math.ceil(size / mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.pwrite(self._fd, b"\0", self._mapped)  # unlike ftruncate, this never shrinks it
        self._mapped += mmap.ALLOCATIONGRANULARITY
        return memoryview(mmap.mmap(self._fd, size, offset=start))

    def close(self) -> None:
        os.close(self._fd)

    def add(self, series: Series, count: Count, amount: float) -> None:
        self._pending_counts[series][count] += amount

    def add_requests(self, series: Series, code: str, durations: list[float]) -> None:
        counts = self._pending_counts[series]
        counts[Count.REQUESTS] += len(durations)
        if count := _COUNTED_AS.get(code, Count.ERRORS):
            counts[count] += len(durations)
        if code == "rate_limited":
            counts[Count.RATE_LIMITED] += len(durations)
        if code in _TIMED:
            counts[Count.TIMED] += len(durations)
            counts[Count.LATENCY] += sum(durations)
            self._pending_buckets[series].update(map(_bucket, durations))

    def flush(self) -> None:
        if not (self._pending_counts and try_flock(self._fd)):
            return  # the next flush takes these along
        try:
            self._write(self._clock())
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
            self._pending_counts.clear()
            self._pending_buckets.clear()

    def _write(self, now: float) -> None:
        self._follow_rows()
        if new := [series for series in self._pending_counts if series not in self._rows]:
            self._add_rows(new, now)
        rings = self._steps, self._seconds, self._latencies
        step, second, recent_step = (ring.place(now, len(self._rows)) for ring in rings)
        steps, seconds, latencies = (ring.cells for ring in rings)
        for series, counts in self._pending_counts.items():
            if (row := self._rows.get(series)) is not None:
                for column, amount in counts.items():
                    steps[step, row, column] += amount
                    seconds[second, row, column] += amount
                for column, amount in self._pending_buckets.get(series, {}).items():
                    latencies[recent_step, row, column] += amount

    def _follow_rows(self) -> None:
        if self._header[0] != self._rows_changed_at:
            changed_at, rows = self._state_dir.read("recent-rows") or (0.0, [])
            self._rows = {Series(*each): row for row, each in enumerate(rows)}
            self._rows_changed_at = changed_at

    def _add_rows(self, new: list[Series], now: float) -> None:
        """Once all rows are taken, those with no traffic left in them are used again."""
        if self._header[1] and now - self._header[1] < STEP:
            return
        rows = list(self._rows)
        while new and len(rows) < MAX_SERIES:
            rows.append(new.pop())
        if new:
            used = self._steps.read(now, list(range(MAX_SERIES))).any(axis=(1, 2))
            for row in np.flatnonzero(~used):
                if new and rows[row] not in self._pending_counts:
                    rows[row] = new.pop()
        if new:
            self._header[1] = now
        self._header[0] = max(now, math.nextafter(self._header[0], math.inf))
        self._state_dir.write("recent-rows", [self._header[0], list(map(tuple, rows))])
        self._follow_rows()

    def read(self, tenant: str | None) -> Traffic:
        """One tenant's traffic, or everyone's."""
        self._follow_rows()
        now, full_at = self._clock(), self._header[1]
        series = [each for each in self._rows if not tenant or each.tenant in (tenant, ANY_TENANT)]
        steps = self._steps.read(now, [self._rows[each] for each in series])
        active = np.flatnonzero(steps.any(axis=(1, 2)))
        series = [series[n] for n in active]
        rows = [self._rows[each] for each in series]
        rates = self._seconds.total(now, rows) / (LAST_SECONDS - 1 + now % 1)
        complete = not full_at or now - full_at > STEP * STEPS
        return Traffic(series, steps[active], rates, self._latencies.total(now, rows), complete)
