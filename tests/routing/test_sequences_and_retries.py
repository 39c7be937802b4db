import math
from collections import Counter
from time import monotonic

from gateway.routing import sequence_table
from gateway.routing.sequence_table import ENDED, Seen, SequenceTable, digest, ranked
from gateway.runtime.shared_numbers import SharedNumbers, new_table
from tests.support.shared import new_numbers

OPEN = Seen(digest("m"), 1, math.inf)


def test_a_new_replica_takes_its_share_and_moves_nothing_else():
    before = [ranked(sequence, "ab") for sequence in range(900)]
    after = [ranked(sequence, "cba") for sequence in range(900)]
    assert [[x for x in order if x != "c"] for order in after] == before
    assert min(Counter(order[0] for order in after).values()) > 250


def test_workers_share_where_a_sequence_lives_until_it_idles_out():
    fd = new_table()
    one, other = (SequenceTable(SharedNumbers(fd), "table") for _ in "12")
    one.record(7, OPEN, as_of=1)
    assert other.find(7) == OPEN and other.find("7") is None
    assert other.with_open_sequences("mn") == {"m"}
    one.record(7, OPEN._replace(until=monotonic()), as_of=2)
    assert other.find(7) is None and not other.with_open_sequences("mn")


def test_a_late_answer_does_not_open_a_sequence_that_has_ended():
    table = SequenceTable(new_numbers(), "table")
    table.record(7, ENDED, as_of=2)
    table.record(7, OPEN, as_of=1)
    assert table.find(7) is None


def test_fifty_thousand_sequences_have_room():
    table = SequenceTable(new_numbers(), "table")
    for sequence in range(50_000):
        table.record(sequence, OPEN, as_of=1)
    assert all(map(table.find, range(50_000)))


def test_a_full_table_forgets_no_sequence_and_keeps_every_model(monkeypatch):
    monkeypatch.setattr(sequence_table, "_BUCKETS", 1)
    table = SequenceTable(new_numbers(), "table")
    for sequence in range(100):
        table.record(sequence, OPEN, as_of=1)
    assert [sequence for sequence in range(100) if table.find(sequence)] == [*range(64)]
    assert table.with_open_sequences("mn") == {"m", "n"}
