import json
import math

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import InvalidRequest
from gateway.tensors import json_body, json_reply
from gateway.tensors.array_text import decode_value
from gateway.tensors.json_body import ArrayText
from gateway.tensors.tensor import DTYPES, FLOATS, Tensor
from gateway.tensors.values import OVERFLOW, decode_nested
from tests.support.damage import examples


def decode(text, datatype):
    shape, chunks = decode_nested(json_body.loads(text.encode()), datatype, "X")
    return Tensor("X", datatype, shape, chunks)


def encode(array, datatype):
    tensor = Tensor("X", datatype, array.shape, [array.tobytes()])
    return orjson.dumps(json_reply.tensor_json(tensor, array.shape)).decode()


@pytest.mark.parametrize(
    ("text", "datatype", "message"),
    [
        ("[0, 1, 2, 300]", "UINT8", "X[3]: 300 does not fit UINT8 (0 to 255)"),
        ("[[0], [-1]]", "UINT64", "X[1][0]: -1 does not fit UINT64"),
        ("[4294967297]", "INT32", "does not fit INT32"),
        ("[1e999999999]", "INT64", "does not fit INT64"),
        ("[1.5]", "INT32", "1.5 is not a whole number"),
        ("[1.00000000000000000001]", "INT32", "not a whole number"),
        ("[1e-999999999]", "INT32", "not a whole number"),
        (f"[1e{10**20}]", "INT32", "too long"),
        ("[true, 2]", "INT8", "X[0]: true is not a whole number"),
        ("[NaN]", "INT8", "NaN is not a whole number"),
        ('["1"]', "INT8", '"1" is not a whole number'),
        ("[1, null]", "FP32", "X[1]: null is not a number"),
        ("[true]", "FP32", "true is not a number"),
        ('["1.5"]', "FP32", "is not a number"),
        ("[{}]", "FP32", "an object is not a number"),
        ("[1e39]", "FP32", "1e39 does not fit FP32"),
        ("[65520]", "FP16", "65520 does not fit FP16"),
        ("[3.4e38]", "BF16", "does not fit BF16"),
        ("[-1e999]", "FP64", "does not fit FP64"),
        (f"[{10**400}]", "FP64", "does not fit FP64"),
        ("[NaN, 1e999]", "FP64", "X[1]: 1e999 does not fit FP64"),
        ('[1e39, "x"]', "FP32", "X[0]: 1e39 does not fit FP32"),
        ("[1]", "BOOL", "write true or false"),
        ("[[1, 2], [3]]", "INT8", "X[1]: the list is ragged"),
        ("[1, [2]]", "INT8", "ragged"),
        ("[1]", "BYTES", "1 is not BYTES"),
        ("[1.5]", "BYTES", "1.5 is not BYTES"),
        ("[NaN]", "BYTES", "NaN is not BYTES"),
        ('[{"b64": "a"}]', "BYTES", "base64"),
        ('[{"b64": "é"}]', "BYTES", "base64"),
        ('["\\ud800"]', "BYTES", "surrogate"),
        ("[" * 40 + "]" * 40, "INT8", "nested too deeply"),
        ("[" + "9" * 5000 + "]", "INT8", "too long"),
        ('{"a": 1, "a": 2}', "INT8", '"a" appears twice'),
    ],
    ids=lambda value: value[:24],
)
def test_refusals_name_the_place_and_the_cause(text, datatype, message):
    with pytest.raises(InvalidRequest) as refusal:
        decode(text, datatype)
    assert message in refusal.value.message


def test_integers_keep_every_digit():
    text = "[9007199254740993.0, 18446744073709551615, 3e2]"
    assert decode(text, "UINT64").array().tolist() == [2**53 + 1, 2**64 - 1, 300]


def both_ways(text, datatype):
    """What each decoder makes of a list: its bytes, or None if it refuses."""
    body = text.encode()
    for value in json_body.loads(body), ArrayText(body, 0, len(body), 100):
        try:
            yield b"".join(decode_value(value, datatype, "X")[1])
        except InvalidRequest:
            yield None


def as_numpy_casts(numbers, datatype):
    with np.errstate(all="ignore"):
        cast = np.array(list(map(float, numbers))).astype(DTYPES[datatype])
    return cast.tobytes() if np.isfinite(cast).all() else None


NUMBERS = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.integers(-(2**70), 2**70).map(str),
    st.from_regex(r"-?[0-9]\.[0-9]{1,40}(e-?[0-9]{1,2})?", fullmatch=True),
    # Just above a tie of FP16, BF16, FP32 and FP64.
    st.sampled_from([f"{2**bits + 1}.{'0' * 30}1" for bits in (11, 8, 24, 53)]),
)


@examples(500)
@given(st.lists(NUMBERS, min_size=1, max_size=3), st.sampled_from(sorted(FLOATS)))
def test_a_float_is_the_nearest_double_and_then_cast(numbers, datatype):
    expected = as_numpy_casts(numbers, datatype)
    assert list(both_ways(f"[{','.join(numbers)}]", datatype)) == [expected] * 2


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32"])
def test_a_float_is_refused_just_where_the_cast_would_be_infinite(datatype, sign):
    beyond = sign * OVERFLOW[datatype]
    within = [math.nextafter(beyond, 0)] * 2
    assert as_numpy_casts(within, datatype) and not as_numpy_casts([beyond], datatype)
    assert list(both_ways(str(within), datatype)) == [as_numpy_casts(within, datatype)] * 2
    assert list(both_ways(str([beyond]), datatype)) == [None] * 2


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_body_may_begin_with_a_byte_order_mark_and_end_with_a_nul(encoding, count):
    body = (json.dumps({"é": [0.5] * count}, ensure_ascii=False) + "\0").encode(encoding)
    shape, chunks = decode_value(json_body.parse(body, 10_000)["é"], "FP32", "X")
    assert (shape, b"".join(chunks)) == ((count,), np.full(count, 0.5, "f4").tobytes())


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "latin-1"])
def test_a_body_in_another_encoding_is_told_to_be_utf_8(encoding, count):
    body = json.dumps({"é": [0.5] * count}, ensure_ascii=False).encode(encoding)
    with pytest.raises(InvalidRequest, match="save JSON as UTF-8"):
        json_body.parse(body, 10_000)


@pytest.mark.parametrize("datatype", ["FP16", "BF16"])
def test_every_16_bit_float_survives_json(datatype):
    values = np.arange(2**16, dtype=np.uint16).view(DTYPES[datatype])
    with np.errstate(invalid="ignore"):
        values = values[~np.isnan(values)]
    assert decode(encode(values, datatype), datatype).data() == values.tobytes()


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_floats_are_short_and_strict(datatype):
    values = np.array([0.1, np.nan, -np.inf, np.inf]).astype(DTYPES[datatype])
    assert encode(values, datatype) == '[0.1,"NaN","-Infinity","Infinity"]'


@pytest.mark.parametrize("shape", [(30,), (2, 15), (15, 2), (1, 3, 10)])
def test_a_reply_written_in_pieces_is_the_same(monkeypatch, shape):
    monkeypatch.setattr(json_reply, "_VALUES_AT_ONCE", 4)
    values = np.arange(30, dtype=np.int32).reshape(shape)
    assert json.loads(encode(values, "INT32")) == values.tolist()
