"""Numbers the captured steps of each sequence, so that a replay can tell that one is missing."""

import functools
import random
from time import monotonic

from gateway.routing.sequence_table import Seen, SequenceTable
from gateway.runtime.shared_numbers import SharedNumbers


class StepNumbers:
    def __init__(self, numbers: SharedNumbers) -> None:
        self._numbers = numbers

    @functools.cached_property
    def _table(self) -> SequenceTable:
        return SequenceTable(self._numbers, "captured-steps")

    def next(self, sequence: object, until: float) -> int:
        """The upper 31 bits are drawn once for a sequence, and so tell gateways apart."""
        seen = self._table.find(sequence)
        number = seen.place + 1 if seen else random.getrandbits(31) << 32 | 1
        self._table.record(sequence, Seen(0, number, until), monotonic())
        return number
