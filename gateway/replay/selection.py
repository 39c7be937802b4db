"""Which of the selected records can run again: single requests, and whole sequences."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from gateway.capture.reader import Filter, Place, Reader
from gateway.capture.schema import Flag

NEVER_RAN = "never reached the model"
NOT_WHOLE = "in a sequence that is not whole"
UNREADABLE = "damaged, or removed meanwhile"

# A caller repeats a step that was refused, so it must not run here.
_RAN = "(sent > 0 AND (status NOT IN (404, 429, 503) OR code = 'model_error'))"
_SINGLE = f"sequence = '' AND named AND {_RAN}"


class Step(NamedTuple):
    place: Place
    number: int
    ran: bool
    named: bool
    flags: int


class Selection:
    def __init__(self, reader: Reader, wanted: Filter) -> None:
        self.reader, self.skipped = reader, Counter[str]()
        reader.select(wanted)
        if wanted.id is not None and self._count("sequence > ''"):
            reader.select(wanted, all_steps=True)  # one step's id stands for its sequence
        self.total = self._count(_SINGLE) + sum(map(len, self._sequences(self.skipped)))
        self.skipped[NEVER_RAN] += self._count(f"named AND NOT {_RAN}")

    def singles(self) -> Iterator[Place]:
        return self.reader.places(_SINGLE)

    def sequences(self) -> Iterator[list[Place]]:
        return self._sequences(Counter())

    def _count(self, condition: str) -> int:
        query = f"SELECT count(*) FROM chosen WHERE {condition}"
        return int(self.reader.index.execute(query).fetchone()[0])

    def _sequences(self, skipped: Counter[str]) -> Iterator[list[Place]]:
        rows = self.reader.index.execute(
            "SELECT tenant, model, version, sequence, file, row, CAST(step + 0 AS INTEGER), "
            f"{_RAN}, named, CAST(flags + 0 AS INTEGER) FROM chosen WHERE sequence > '' "
            "ORDER BY tenant, model, version, sequence, max(sent, time)"
        )
        for _, same_id in groupby(rows, itemgetter(0, 1, 2, 3)):
            steps = (Step(Place(*r[4:6]), r[6] or 0, r[7], r[8], r[9] or 0) for r in same_id)
            for sequence in _divided(steps):
                ran = [step for step in sequence if step.ran]
                if not any(step.named for step in ran):
                    continue
                if is_whole(sequence):
                    yield [step.place for step in ran]
                else:
                    skipped[NOT_WHOLE] += len(ran)


def _divided(steps: Iterator[Step]) -> Iterator[list[Step]]:
    """An id may be used again."""
    sequence: list[Step] = []
    for step in steps:
        if step.ran and step.flags & Flag.STARTS:
            yield sequence
            sequence = []
        sequence.append(step)
        if step.ran and step.flags & Flag.ENDS:
            yield sequence
            sequence = []
    yield sequence


def is_whole(steps: list[Step]) -> bool:
    """It has its start and its end, and no gateway's numbers have a gap."""
    if not (steps[0].ran and steps[0].flags & Flag.STARTS):
        return False
    if not (steps[-1].ran and steps[-1].flags & Flag.ENDS):
        return False
    for _, of_one_gateway in groupby(sorted(step.number for step in steps), lambda n: n >> 32):
        numbers = list(of_one_gateway)
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            return False
    return True
