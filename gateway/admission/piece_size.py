"""How many rows of a split batch go in its next piece. No I/O.

A piece inside Triton cannot be passed. So pieces shrink while other callers have short deadlines,
but only as far as that helps them, and costs little: some models take as long for one row as for
a full batch.
"""

import math

from gateway.admission.job import Job
from gateway.admission.priority import Priority

_SHARE_OF_TIMEOUT = 0.5  # what a piece may take, with its wait behind the batch's other pieces
_LEAST_RATE = 0.75  # of that with full pieces
_HURRIED = 1.0  # seconds; beside such timeouts, the first pieces are small too
_HURRY_LASTS = 5.0


class RecentTimeouts:
    def __init__(self) -> None:
        self._shortest = [(math.inf, 0.0)] * len(Priority)  # each with when it came

    def note(self, job: Job, now: float) -> None:
        timeout, (shortest, seen_at) = job.deadline - now, self._shortest[job.priority]
        if not (job.piece or job.probe) and (
            timeout < 1.1 * shortest or now > seen_at + _HURRY_LASTS
        ):
            self._shortest[job.priority] = timeout, now

    def shortest(self, priority: Priority, now: float) -> float:
        """Of the callers to whom a batch of this priority should give way."""
        since, ahead = now - _HURRY_LASTS, self._shortest[: priority + 1]
        return min([timeout for timeout, seen_at in ahead if seen_at > since], default=math.inf)


class PieceSize:
    def __init__(self, most: int, at_once: int) -> None:
        self._sizes = [most >> halvings for halvings in range(most.bit_length())]
        self._at_once = at_once
        self._last = self._in_a_row = 0
        self._quickest: dict[int, float] = {}  # seconds, by rows

    def choose(self, timeout: float) -> int:
        """`timeout` is the shortest of the other callers'."""
        full = self._sizes[0]
        if not self._quickest:
            long = timeout > _HURRIED
            return full if long else self._sizes[min(3, len(self._sizes) - 1)]
        least_rate = _LEAST_RATE * full / self._seconds(full)
        worthwhile = [rows for rows in self._sizes if rows / self._seconds(rows) >= least_rate]
        fitting = (r for r in worthwhile if self._seconds(r) <= _SHARE_OF_TIMEOUT * timeout)
        return next(fitting, worthwhile[-1] if self._seconds(worthwhile[-1]) < timeout else full)

    def sent(self, rows: int) -> bool:
        """Whether its time will be typical: it replaces a piece of its own size, behind others."""
        self._in_a_row = self._in_a_row + 1 if rows == self._last else 1
        self._last = rows
        return self._in_a_row > self._at_once

    def ended(self, rows: int, seconds: float) -> None:
        """For a typical piece."""
        self._quickest[rows] = min(self._quickest.get(rows, seconds), max(seconds, 1e-6))

    def _seconds(self, rows: int) -> float:
        """A line through the smallest and the largest size that was tried, or else through 0."""
        (few, short), (many, long) = min(self._quickest.items()), max(self._quickest.items())
        per_row = long / many
        if many > few:
            per_row = min(max(long - short, 0.0) / (many - few), per_row)
        return long + (rows - many) * per_row
