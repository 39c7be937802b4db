"""The fast decoder against the reference: what they accept, return and refuse."""

import json
from decimal import Decimal
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway.errors import InvalidRequest, TooLarge
from gateway.tensors import array_text, json_body, whole_numbers
from gateway.tensors.json_body import ArrayText
from gateway.tensors.tensor import DTYPES
from gateway.tensors.values import decode_nested
from tests.support.damage import examples

pytestmark = pytest.mark.slow

ODD = [
    *("true", "false", "null", "NaN", "-Infinity", '"NaN"', '"Infinity"', '"x"', "{}", "[]"),
    *("3.0", "1e2", "-0", "-0.0", "1e39", "1e999", "1e-999", "65519.99", "16777217", "01", "1."),
    *("7.038531e-26", "1.00390625000000000000001", "18446744073709551616", "9007199254740993"),
]
PLAIN = st.one_of(
    st.integers(0, 100).map(str),
    st.integers(-(2**63), 2**64).map(str),
    st.floats(-6e4, 6e4).map(repr),
)


@st.composite
def array_texts(draw):
    leaves = draw(st.sampled_from([st.integers(0, 100).map(str), PLAIN, st.just("true")]))
    if draw(st.booleans()):
        leaves = st.one_of(leaves, leaves, st.sampled_from(ODD))
    comma = draw(st.sampled_from([",", ", ", " ,\r\n "]))

    def nest(shape):
        return (
            f"[{comma.join(nest(shape[1:]) for _ in range(shape[0]))}]" if shape else draw(leaves)
        )

    text = nest(draw(st.lists(st.sampled_from([1, 2, 3, 4, 0]), min_size=1, max_size=3)))
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2]))):
        at = draw(st.integers(0, len(text)))
        text = (
            text[:at] + draw(st.sampled_from(["", *'[],1 "}'])) + text[at + draw(st.booleans()) :]
        )
    return text


def outcome(decode):
    try:
        shape, chunks = decode()
    except InvalidRequest as refusal:
        return "refused", refusal.message
    return shape, b"".join(chunks)


@examples(800)
@given(
    array_texts(),
    st.sampled_from([*DTYPES, "BYTES"]),
    st.sampled_from([1, 7, 1000]),
    st.sampled_from([0, 512]),
)
@example("[0],1111,[0]", "INT8", 1, 0)
def test_the_fast_decoder_agrees_with_the_reference(text, datatype, piece_bytes, long_row):
    body = f'{{"a": "\\"[", "X": {text}, "z": 1}}'.encode()

    def fast():
        with (
            patch.object(json_body, "LONG_ARRAY_BYTES", 1),
            patch.object(array_text, "WHOLE_BYTES", piece_bytes),
            patch.object(array_text, "PIECE_BYTES", piece_bytes),
            patch.object(array_text, "SLOW_PIECE_BYTES", 4),
            patch.object(array_text, "LONG_ROW_BYTES", long_row),
        ):
            return array_text.decode_value(json_body.parse(body, 1000)["X"], datatype, "X")

    expected = outcome(lambda: decode_nested(json_body.loads(body)["X"], datatype, "X"))
    found = outcome(fast)
    # With several faults in one text, each may name another first.
    if expected[0] == "refused" and ("JSON" in expected[1] or "ragged" in expected[1]):
        assert found[0] == "refused"
    else:
        assert found == expected


@pytest.mark.parametrize("shape", [(200_000,), (3, 300, 200), (100_000, 2)])
def test_long_arrays_take_the_fast_way(shape):
    values = np.random.default_rng(0).random(shape).astype(np.float32)
    text = json_body.parse(json.dumps({"X": values.tolist()}).encode(), 10)["X"]
    assert type(text) is ArrayText
    with patch.object(json_body, "loads", side_effect=AssertionError("the slow way")):
        found, chunks = array_text.decode_value(text, "FP32", "X")
    assert (found, b"".join(chunks)) == (shape, values.tobytes())


def test_a_fault_deep_in_a_long_array_is_located():
    values = np.zeros((400, 1000), int)
    values[399, 7] = 256
    text = json_body.parse(json.dumps({"X": values.tolist()}).encode(), 10)["X"]
    with pytest.raises(InvalidRequest, match=r"X\[399\]\[7\]: 256 does not fit"):
        array_text.decode_value(text, "UINT8", "X")


def test_an_array_inside_a_string_stays_text():
    document = {"a\\": '\\": [' + "1," * 1000 + "1]}", "b": [["x"], [1] * 1000]}
    assert json_body.parse(json.dumps(document).encode(), 10_000) == document


@pytest.mark.parametrize(
    "body",
    [
        b"[" * 2000,
        b'{"a":' * 2000,
        b"[" + b'"a",' * 2000,
        ('\ufeff["Ģ",' + "[]," * 2000).encode(),
    ],
    ids=len,
)
def test_values_outside_number_arrays_are_limited(body):
    with pytest.raises(TooLarge, match=r"limits\.max_json_values"):
        json_body.parse(body, 500)


@st.composite
def spellings(draw):
    """A number at or beside a whole one, a limit or a tie, with its point and exponent anywhere."""
    edges = [0, 3, 2049, 2**24 + 1, 10**15, 2**53, 2**63, 10**19, 2**64]
    whole = draw(st.one_of(st.sampled_from(edges), st.integers(0, 2**64), st.integers(0, 999)))
    whole = abs(whole + draw(st.sampled_from([0, 0, -1, 1])))
    tail = "0" * draw(st.sampled_from([0, 1, 1, 2, 14, 30])) + draw(st.sampled_from(["", "", "1"]))
    exponent = draw(st.sampled_from([0, 0, 0, 1, -1, 18, -30]))
    digits = f"{Decimal(f'{whole}.{tail}e{-exponent}'):f}"
    mark = draw(st.sampled_from(["e{}", "E{:+03}"])).format(exponent) if exponent else ""
    return draw(st.sampled_from(["", "", "-"])) + digits + mark


@examples(1500)
@given(
    st.lists(spellings(), min_size=1, max_size=3),
    st.sampled_from(["INT64", "INT64", "UINT64", "INT32", "FP16", "BF16", "FP32"]),
    st.sampled_from([1, 5, 1000]),
)
@example(["1e-999", "3.0"], "INT32", 1000)
@example(["3.0", "3.00000000000000000001"], "INT32", 1)
@example(["9007199254740993.0", "-9223372036854775808.0"], "INT64", 1000)
@example(["9223372036854775808.0"], "INT64", 1000)
@example(["18446744073709551616.0"], "UINT64", 1000)
@example(["NaN", "1.6e308"], "FP64", 1000)
def test_it_agrees_on_every_way_to_write_a_number(numbers, datatype, cached_bytes):
    text = f"[{','.join(numbers)}]".encode()
    with patch.object(whole_numbers, "_CACHED_BYTES", cached_bytes):
        array = ArrayText(text, 0, len(text), 1000)
        found = outcome(lambda: array_text.decode_value(array, datatype, "X"))
    assert found == outcome(lambda: decode_nested(json_body.loads(text), datatype, "X"))


@pytest.mark.parametrize(
    ("numbers", "datatype"),
    [
        ("3.0, 0.0, -0.0, 7", "UINT8"),
        ("3.00, -2.5e1, 3.000000000000000000e+00, 0e0", "INT32"),
        ("9007199254740993.0, -9223372036854775808.0, 1e+18", "INT64"),
        ("18446744073709551615.0, 1.0", "UINT64"),
        ("true, false", "BOOL"),
        ('0.5, NaN, "NaN", Infinity, "-Infinity"', "FP32"),
        ("2049, 2051.0, 0.5", "FP16"),
        ("16777217, 1", "FP32"),
    ],
)
def test_other_usual_spellings_take_the_fast_way_too(numbers, datatype):
    body = f'{{"X": [{", ".join([numbers] * 5000)}]}}'.encode()
    expected = outcome(lambda: decode_nested(json_body.loads(body)["X"], datatype, "X"))
    text = json_body.parse(body, 10)["X"]
    with patch.object(json_body, "loads", side_effect=AssertionError("the slow way")):
        assert outcome(lambda: array_text.decode_value(text, datatype, "X")) == expected
    assert expected[0] != "refused"
