import json
from fractions import Fraction

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import InvalidRequest
from gateway.tensors import json_body, json_reply
from gateway.tensors.tensor import DTYPES, Tensor
from gateway.tensors.values import decode_nested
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
        ("[1]", "BOOL", "write true or false"),
        ("[[1, 2], [3]]", "INT8", "X[1]: the list is ragged"),
        ("[1, [2]]", "INT8", "ragged"),
        ("[1]", "BYTES", "1 is not BYTES"),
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


@examples(300)
@given(
    st.sampled_from([("FP16", "u2", 0x7BFE), ("BF16", "u2", 0x7F7E), ("FP32", "u4", 0x7F7FFFFE)]),
    st.floats(0, 1),
    st.sampled_from([-1, 0, 1]),
)
def test_a_decimal_beside_a_tie_rounds_to_the_nearest(kind, place, side):
    datatype, unsigned, largest = kind
    bits = np.array([0, 1], unsigned) + np.array([int(place * largest)], unsigned)
    below, above = map(Fraction, bits.view(DTYPES[datatype]).astype(np.float64).tolist())
    digits = int((below + above) / 2 * 10**200) + side
    chosen = decode(f"[{digits}e-200]", datatype).array().view(unsigned)[0]
    assert chosen == {-1: bits[0], 1: bits[1], 0: bits[bits % 2 == 0][0]}[side]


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
