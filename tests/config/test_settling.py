"""When a file that is being rewritten counts, on a simulated clock."""

import pytest

from gateway.config.followed_file import Content, Settling

OLD, WHOLE = b"tenants:\n  a: {}\n  b: {}\n", b"tenants:\n  a: {}\n"


def settled(seen, first=OLD):
    """`seen` is what five looks a second find: the text, and when it was written."""
    settling = Settling()
    for look in range(-10, 0):
        settling.has_settled(Content(first), -1, look / 5)
    return [
        (look / 5, data)
        for look, (data, written_at) in enumerate(seen)
        if settling.has_settled(Content(data), written_at, look / 5)
    ]


@pytest.mark.parametrize("text", [WHOLE, b"other", b""])
def test_a_file_that_is_saved_once_counts_after_half_a_second(text):
    assert settled([(text, 1)] * 5)[0] == (0.6, text)


@pytest.mark.parametrize("meanwhile", [b"", OLD[:9]])
def test_what_a_slow_writer_leaves_for_a_moment_never_counts(meanwhile):
    found = settled([(meanwhile, 1)] * 3 + [(OLD + b"  c: {}\n", 2)] * 5)
    assert {data for _, data in found} == {OLD + b"  c: {}\n"}


@pytest.mark.parametrize("text", [WHOLE, OLD + b"  c: {}\n"])
@pytest.mark.parametrize("empty_at", [(), (1,), (0, 1)])
def test_a_file_that_is_rewritten_all_the_time_counts_and_its_gaps_do_not(text, empty_at):
    found = settled([(b"" if look % 3 in empty_at else text, look) for look in range(20)])
    assert {data for _, data in found} == {text} and found[0][0] < 3


def test_to_find_it_empty_during_several_rewrites_is_not_to_find_that_it_stays_empty():
    assert not settled([(b"", look) for look in range(20)])


def test_a_file_that_never_stops_changing_counts_every_five_seconds():
    found = settled([(b"# %d\n" % look + WHOLE, look) for look in range(60)])
    assert [at for at, _ in found] == pytest.approx([5, 10.2], abs=0.3)
