from gateway.runtime import shared_numbers
from gateway.runtime.shared_numbers import SharedNumbers, new_table
from gateway.runtime.supervised import failure_counts
from tests.support.shared import new_numbers


def test_names_that_come_and_go_take_no_more_room_and_begin_as_zeros():
    numbers = new_numbers()
    kept = numbers.block(644, "stays")
    kept[0] = 7
    for replica in range(400):
        block = numbers.block(644, "model time", replica)
        assert not any(block)
        block[5] = 1
    assert numbers._counts["numbers"] == 3 * 644 and kept[0] == 7


def test_a_block_that_another_process_holds_is_not_given_away():
    one = SharedNumbers(fd := new_table())
    other = SharedNumbers(fd)
    other._seat, other._counts["seats"] = 1, 2  # as locks are for a whole process
    theirs = other.block(1, "rate")
    one.block(1, "rate")[0] = 5
    one.block(1, "another")[0] = 6
    assert theirs[0] == one.block(1, "rate")[0] == 5


def test_a_full_table_says_so_and_still_gives_numbers(monkeypatch, caplog):
    monkeypatch.setattr(shared_numbers, "_NUMBERS", 10)
    numbers = new_numbers()
    first, second = numbers.block(8, "a"), numbers.block(8, "b")
    second[0] = 1
    assert not any(first) and "the table is full" in caplog.text
    assert failure_counts.pop("shared counters") == 1
