"""Refuses a batch that runs in pieces, once it is clear that it cannot end in time. No I/O."""

import math

from gateway.admission import refusals
from gateway.admission.entry import QueueEntry
from gateway.admission.model_queue import ModelQueue

_CHECK_EVERY = 0.02
_MIN_PIECES = 3
_FIT_MARGIN = 0.8  # a caller who sends as much as we say would fit should be served


class SplitBatch:
    def __init__(
        self, queue: ModelQueue, piece: QueueEntry, rows: int, rows_per_piece: int, now: float
    ) -> None:
        """`piece` stands for each of them. Raises if the model's recent rate is too low."""
        self._queue, self._piece = queue, piece
        queue.sizes.weigh(piece, now)
        self._rows, self._rows_per_piece = rows, rows_per_piece
        self._pieces = math.ceil(rows / rows_per_piece)
        self._left, self._ended = rows / rows_per_piece, 0.0  # in full pieces
        self._time = piece.deadline - now
        self._first_ended: float | None = None
        self._check_at = now
        for capacity in queue.capacities.values():
            if not capacity.load:  # a refusal here sends nothing that could correct an old rate
                capacity.latency.forget_if_rested(now)
        expected, items = queue.shedding.forecast(piece, self._pieces), self._pieces * piece.work
        if expected.certain_wait(self._pieces, items) > self._time > 0:
            self._refuse(expected.wait(self._pieces, items) / self._pieces)

    def piece_ended(self, now: float, part: float = 1.0) -> None:
        """Raises if the rest would take too long at the pace so far. `part` of a full piece."""
        self._left -= part
        if self._first_ended is None:
            self._first_ended = now  # the pace counts from here, as the first may have had to wait
            return
        measured, ended = now - self._first_ended, self._ended + part
        self._ended = ended
        if ended < _MIN_PIECES or self._left < 1e-6 or now < self._check_at:
            return
        self._check_at = now + _CHECK_EVERY
        each, time_left = measured / ended, self._piece.deadline - now
        trust = measured / (measured + min(self._time / 10, 1.0))  # a start is not typical
        if not trust * each * self._left > time_left > 0:
            return
        # Other callers may be in the way only for a moment, so at first they do not count.
        expected = self._queue.shedding.forecast(self._piece, round(ended))
        alone = expected.wait(self._left, self._left * self._piece.work)
        if alone > time_left or measured > self._time / 4:
            first = self._time - time_left - measured
            self._refuse(each, waited=max(first - each, 0.0))

    def _refuse(self, each: float, waited: float = 0.0) -> None:
        """`waited` is the time that was lost before the first piece ran."""
        fit = math.floor(_FIT_MARGIN * (self._time - waited) / each) * self._rows_per_piece
        needed = waited + each * self._pieces
        raise refusals.too_many_items(self._queue.model, self._rows, needed, self._time, fit)
