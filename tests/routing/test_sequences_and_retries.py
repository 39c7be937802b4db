from collections import Counter

from gateway.routing import sequence_table
from gateway.routing.retry import RetryBudget
from gateway.routing.sequence_table import SequenceTable, ranked


def test_a_new_replica_takes_its_share_and_moves_nothing_else():
    before = [ranked(sequence, "ab") for sequence in range(900)]
    after = [ranked(sequence, "cba") for sequence in range(900)]
    assert [[x for x in order if x != "c"] for order in after] == before
    assert min(Counter(order[0] for order in after).values()) > 250


def test_workers_share_where_a_sequence_lives_until_it_idles_out(tmp_path):
    one, other = SequenceTable(tmp_path / "table"), SequenceTable(tmp_path / "table")
    one.record("m", 7, "b", expiry=10)
    assert other.find("m", 7, "ab", now=5) == "b"
    assert other.find("m", 7, "a", now=5) == ""
    assert other.find("m", "7", "ab", now=5) is None
    assert other.find("m", 7, "ab", now=11) is None


def test_a_sequence_never_takes_anothers_entry_for_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sequence_table, "_ENTRIES", 1)
    table = SequenceTable(tmp_path / "table")
    table.record("m", 7, "b", expiry=10)
    assert table.find("m", 8, "ab", now=5) is None


def test_a_quiet_time_saves_up_no_storm_of_retries():
    fresh, rested = RetryBudget(), RetryBudget()
    for _ in range(1000):
        rested.deposit()
    assert sum(iter(rested.withdraw, False)) == sum(iter(fresh.withdraw, False)) > 0


def test_retries_settle_at_a_tenth_of_the_requests():
    budget = RetryBudget()
    while budget.withdraw():
        pass
    retries = 0
    for _ in range(1000):
        budget.deposit()
        retries += budget.withdraw()
    assert 95 <= retries <= 100
