"""How long one replica takes over a model's requests when it is kept fully busy. No I/O.

It is read from Triton's statistics. They hold no waits and cover every client, so all workers and
gateways find the same. A batching model that has time to spare runs small batches, and looks busy
long before it is. So an execution's time is fitted as a line in its rows, which gives the time of a
full batch before one has run.
"""

from collections import deque
from typing import NamedTuple

from gateway.demand.offers import WINDOW
from gateway.tensors.model import Model
from gateway.triton.catalog import Counters

_FEWEST = 5  # executions that are kept, however old
# The spread of the batches' sizes, as the sum of their squared relative deviations. With the first,
# they count as much as the slope that was known. With the second, their slope is remembered.
_SOME_SPREAD, _AMPLE_SPREAD = 0.02, 0.5
_MOST_TRUST = 50.0  # in a remembered slope, as the sum of squared deviations in rows
# Requests that wait for longer than an execution were left out of a batch.
_LEFT_OUT_AFTER, _LEFT_OUT_POLLS, _LEFT_OUT_REMEMBERED = 1.25, 4, 3600.0


class Rules(NamedTuple):
    """How the gateway calls a model."""

    merged: bool = False
    max_inflight: int | None = None


class Pace:
    def __init__(self, model: Model, by_rows: float = 1.0) -> None:
        self.model = model
        # The share of a one-row execution's time that each further row adds. Until sizes have
        # differed it is 1: a batch is not taken to save anything.
        self.by_rows = by_rows
        self._trust = 0.0  # the spread that it was learned from
        self._polls: deque[tuple[float, Counters]] = deque()
        self._sum = Counters()
        self._fixed = self._per_row = 0.0  # seconds
        self._backlog: deque[Counters] = deque(maxlen=_LEFT_OUT_POLLS)  # of polls in a row
        self._fullest, self._fullest_at = float(model.max_batch), 0.0  # rows of a batch

    @property
    def rows_per_call(self) -> int:
        return max(round(self._sum.rows / max(self._sum.requests, 1)), 1)

    def add(self, counted: Counters, now: float) -> None:
        """Takes what Triton has counted between two polls, which holds some batches."""
        polls = self._polls
        polls.append((now, counted))
        total = _added(self._sum, counted)
        while polls[0][0] < now - WINDOW and total.batches - polls[0][1].batches >= _FEWEST:
            total = total.since(polls.popleft()[1])
        self._sum = total
        self._fit()
        if self.model.mixes_requests:
            self._follow_backlog(counted, now)

    def seconds(self, rows: int, rules: Rules) -> float:
        """Of the whole replica's time, for a request of so many rows."""
        model, counted = self.model, self._sum
        instances = min(model.instances, rules.max_inflight or model.instances)
        if model.max_batch:
            pieces, rest = divmod(rows, model.max_batch)
            seconds = pieces * self._execution(model.max_batch)
            if rest:
                together = self._together(rest, rules)
                seconds += self._execution(together * rest) / together
        else:
            seconds = counted.batch_ns / counted.batches / 1e9
        cached = min(counted.cache_hits / max(counted.finished, 1), 1.0)
        return seconds * (1 - cached) / instances

    def _execution(self, rows: float) -> float:
        return self._fixed + self._per_row * rows

    def _together(self, rows: int, rules: Rules) -> float:
        """How many such requests one execution can take."""
        model = self.model
        if not (rules.merged or model.mixes_requests):
            return 1.0
        most = min(model.max_batch // rows, self._fullest / rows)
        if model.preferred_batch and not (rules.merged or model.batch_delay):
            most = min(most, model.preferred_batch // rows)  # only a delay makes Triton go past it
        if rules.max_inflight and not rules.merged:
            most = min(most, rules.max_inflight / model.instances)
        return max(most, 1.0)

    def _fit(self) -> None:
        """By least squares, drawn towards the known slope where the sizes hardly differ."""
        total, count = self._sum, self._sum.batches
        rows, seconds = max(total.rows / count, 1.0), max(total.batch_ns / count / 1e9, 1e-9)
        spread = total.rows_squared - total.rows**2 / count
        covariance = (total.row_ns - total.rows * total.batch_ns / count) / 1e9
        known = seconds * self.by_rows / (1 + self.by_rows * (rows - 1))
        weight = max(_SOME_SPREAD * rows**2, self._trust)
        slope = (covariance + weight * known) / (spread + weight)
        self._per_row = min(max(slope, 0.0), seconds / rows)
        self._fixed = seconds - self._per_row * rows
        if spread >= max(_AMPLE_SPREAD * rows**2, self._trust):
            self.by_rows, self._trust = self._per_row / self._execution(1), min(spread, _MOST_TRUST)

    def _follow_backlog(self, counted: Counters, now: float) -> None:
        """Batches may never fill, as with requests of many shapes. Only a backlog shows that."""
        model, execution = self.model, counted.batch_ns / counted.batches
        waited = counted.queue_ns / max(counted.requests, 1) - model.batch_delay * 1e9
        if waited > _LEFT_OUT_AFTER * execution and not model.sequence_slots:
            self._backlog.append(counted)
        else:
            self._backlog.clear()
        if len(self._backlog) == _LEFT_OUT_POLLS:
            total = _added(*self._backlog)
            rows = total.rows / total.batches
            had_room = rows + total.rows / max(total.requests, 1) <= model.max_batch
            self._fullest, self._fullest_at = rows if had_room else model.max_batch, now
        elif now > self._fullest_at + _LEFT_OUT_REMEMBERED:
            self._fullest = model.max_batch
        else:
            self._fullest = max(self._fullest, self._sum.rows / self._sum.batches)


def _added(*counters: Counters) -> Counters:
    return Counters(*map(sum, zip(*counters, strict=True)))
