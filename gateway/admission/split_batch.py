"""How a batch is cut, and whether it can end in time. No I/O."""

import math

from gateway.admission import refusals
from gateway.admission.job import Job
from gateway.admission.piece_size import PieceSize, RecentTimeouts
from gateway.admission.shedding import Shedding

_MIN_PIECES = 3
_FIT_MARGIN = 0.8  # a caller who sends as much as we say would fit should be served


class SplitBatch:
    def __init__(
        self, shedding: Shedding, timeouts: RecentTimeouts, piece: Job, rows: int, now: float
    ) -> None:
        """`piece` stands for a full one. Raises if the model's recent rate is too low."""
        self._shedding, self._timeouts, self._piece, self._rows = shedding, timeouts, piece, rows
        # Only a few pieces are submitted at a time, so that other callers get their turn.
        self.at_once = 2 * piece.model.instances * max(len(shedding.replicas), 1)
        self.size = PieceSize(piece.rows, self.at_once)
        self._pieces = math.ceil(rows / piece.rows)
        self._left, self._ended = rows / piece.rows, 0.0  # in full pieces
        self._time = piece.deadline - now
        self._first_ended: float | None = None
        for capacity in shedding.replicas.values():
            if not capacity.load:  # a refusal here sends nothing that could correct an old rate
                capacity.latency.forget_if_rested(now)
        expected, items = shedding.forecast(piece, now, self._pieces), self._pieces * piece.work
        if expected.certain_wait(self._pieces, items) > self._time > 0:
            self._refuse(expected.wait(self._pieces, items) / self._pieces)

    def next_rows(self, now: float) -> float:
        """The most rows that the next piece should have."""
        rows = self.size.choose(self._timeouts.shortest(self._piece.priority, now))
        return rows if rows < self._piece.rows else math.inf

    def piece_ended(self, rows: int, now: float) -> None:
        """Raises if the rest would take too long at the pace so far."""
        part = rows / self._piece.rows
        self._left -= part
        if self._first_ended is None:
            self._first_ended = now  # the pace counts from here, as the first may have had to wait
            return
        measured, ended = now - self._first_ended, self._ended + part
        self._ended = ended
        if ended < _MIN_PIECES or self._left < 1e-6:
            return
        each, time_left = measured / ended, self._piece.deadline - now
        trust = measured / (measured + min(self._time / 10, 1.0))  # a start is not typical
        if not trust * each * self._left > time_left > 0:
            return
        # Other callers may be in the way only for a moment, so at first they do not count.
        expected = self._shedding.forecast(self._piece, now, round(ended))
        alone = expected.wait(self._left, self._left * self._piece.work)
        if alone > time_left or measured > self._time / 4:
            first = self._time - time_left - measured
            self._refuse(each, waited=max(first - each, 0.0))

    def _refuse(self, each: float, waited: float = 0.0) -> None:
        """`waited` is the time that was lost before the first piece ran."""
        fit = math.floor(_FIT_MARGIN * (self._time - waited) / each) * self._piece.rows
        needed = waited + each * self._pieces
        raise refusals.too_many_items(self._shedding.model, self._rows, needed, self._time, fit)
