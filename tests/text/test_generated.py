import itertools

from hypothesis import given
from hypothesis import strategies as st

from gateway.text.generated import GeneratedText, GrowingText
from tests.support.damage import examples

TEXTS = st.text("abé🐈", max_size=12)
WORDS = st.lists(st.text("abé🐈", min_size=1, max_size=4), max_size=3)


def expected(text, stops, echoes):
    text = text[max((len(echo) for echo in echoes if text.startswith(echo)), default=0) :]
    for end in range(len(text) + 1):
        if found := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(found)], True
    return text, False


@examples(100)
@given(TEXTS, WORDS, WORDS, st.lists(st.integers(0, 40), max_size=12))
def test_the_result_does_not_depend_on_where_the_chunks_end(text, stops, echoes, cuts):
    data, generated = text.encode(), GeneratedText(stops, echoes)
    chunks = [data[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), 99])]
    found = "".join(map(generated.add, chunks)) + generated.add(b"", last=True)
    assert (found, generated.stopped) == expected(text, stops, echoes)


def test_only_what_may_begin_a_stop_string_is_held_back():
    generated = GeneratedText(["END"])
    assert [generated.add(chunk) for chunk in (b"a E", b"N", b"x", b"EE")] == ["a ", "", "ENx", "E"]


def test_bytes_that_are_no_character_are_replaced():
    generated = GeneratedText([])
    assert generated.add(b"a\xffb\xc3") + generated.add(b"", last=True) == "a\ufffdb\ufffd"


def test_a_growing_text_holds_back_what_may_be_rewritten():
    wholes = ["caf\ufffd", "café ", "café.", "café. It '", "café. It's ", ""]
    growing = GrowingText(at_the_end=False)
    added = [growing.add(whole.encode()).decode() for whole in wholes]
    assert added == ["caf", "é", ".", " It", "'s", ""]
    assert growing.end() == b" "


def test_a_caller_who_waits_gets_the_last_text():
    growing = GrowingText(at_the_end=True)
    assert [growing.add(b"do not"), growing.add(b"don't"), growing.end()] == [b"", b"", b"don't"]
