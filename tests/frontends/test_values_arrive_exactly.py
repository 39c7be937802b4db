"""Every datatype and shape, through every encoding, to a real model and back."""

import base64
import gzip
import io
import json
import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.tensors.tensor import DTYPES, FLOATS, pack_elements
from tests.support.client import assert_error, binary_outputs, binary_request
from tests.support.repository import DATATYPES


def random_array(datatype, shape, seed):
    """Random bits, so that subnormals, infinities and the ends of each range all turn up."""
    rng, count = np.random.default_rng(seed), math.prod(shape)
    if datatype == "BYTES":
        words = [b"", b"plain", 'é"\\\n\0'.encode(), b"NaN", b"[1]", b"\xff\xfe", rng.bytes(9)]
        return np.array([words[i] for i in rng.integers(len(words), size=count)], object).reshape(
            shape
        )
    if datatype == "BOOL":
        return rng.random(shape) < 0.5
    dtype = DTYPES[datatype]
    array = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).reshape(shape).copy()
    if datatype in FLOATS:
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = np.nan  # JSON has one NaN
        array.flat[:3] = [np.inf, -0.0, np.nan]
    return array


def to_bytes(array):
    return pack_elements(array.flat) if array.dtype == object else array.tobytes()


def to_json(array, datatype):
    if datatype == "BYTES":
        return [[{"b64": base64.b64encode(cell).decode()} for cell in row] for row in array]
    return (array.astype(np.float64) if datatype in FLOATS else array).tolist()


def from_json(values, datatype):
    if datatype == "BYTES":
        cells = [v.encode() if isinstance(v, str) else base64.b64decode(v["b64"]) for v in values]
        return pack_elements(cells)
    if datatype in FLOATS:
        return np.array(list(map(float, values))).astype(DTYPES[datatype]).tobytes()
    return np.array(values, DTYPES[datatype]).tobytes()


def strict(response):
    assert response.status_code == 200, response.text
    return json.loads(response.content, parse_constant=pytest.fail, parse_float=Decimal)


def simple_reply(response, datatype):
    rows = strict(response)["outputs"][datatype]
    return from_json([value for row in rows for value in row], datatype)


def by_infer(gateway, datatype, array):
    return simple_reply(gateway.infer("echo", {datatype: to_json(array, datatype)}), datatype)


def by_npy(gateway, datatype, array):
    if datatype == "BYTES":  # .npy cannot keep a trailing NUL
        return by_infer(gateway, datatype, array)
    file = io.BytesIO()
    np.save(file, array.astype(np.float32) if datatype == "BF16" else array)
    reply = gateway.http.post("/infer?model=echo", files={datatype: file.getvalue()})
    return simple_reply(reply, datatype)


def by_v2_json(gateway, datatype, array, nested=False):
    rows = to_json(array, datatype)
    data = rows if nested else [value for row in rows for value in row]
    entry = {"name": datatype, "datatype": datatype, "shape": array.shape, "data": data}
    reply = gateway.http.post("/v2/models/echo/infer", content=json.dumps({"inputs": [entry]}))
    (output,) = strict(reply)["outputs"]
    assert tuple(output["shape"]) == array.shape
    return from_json(output["data"], datatype)


def by_v2_nested(gateway, datatype, array):
    return by_v2_json(gateway, datatype, array, nested=True)


def by_binary(gateway, datatype, array, compress=False):
    request = binary_request({datatype: (datatype, array.shape, to_bytes(array))})
    request["headers"]["Accept-Encoding"] = "gzip" if compress else "identity"
    if compress:
        request["content"] = gzip.compress(request["content"], 1)
        request["headers"]["Content-Encoding"] = "gzip"
    reply = gateway.http.post("/v2/models/echo/infer", **request)
    assert reply.headers.get("Content-Encoding") == ("gzip" if compress else None), reply.text
    found, shape, data = binary_outputs(reply.headers, reply.content)[datatype]
    assert (found, shape) == (datatype, array.shape)
    return data


def by_gzip(gateway, datatype, array):
    return by_binary(gateway, datatype, array, compress=True)


@pytest.mark.parametrize("datatype", DATATYPES)
@settings(max_examples=6)
@given(shape=st.tuples(st.integers(0, 4), st.integers(0, 80)), seed=st.integers(0, 2**32))
@example(shape=(0, 3), seed=0)
@example(shape=(2, 0), seed=0)
def test_the_same_bits_come_back(gateway, datatype, shape, seed):
    array = random_array(datatype, shape, seed)
    for way in (by_infer, by_npy, by_v2_json, by_v2_nested, by_binary, by_gzip):
        assert way(gateway, datatype, array) == to_bytes(array), way.__name__


@pytest.mark.parametrize("datatype", ["FP32", "INT64", "BYTES"])
def test_also_through_shared_memory_and_off_the_event_loop(gateway, datatype):
    before = gateway.metric("shm_requests_total", model="echo")
    for seed, way in enumerate((by_binary, by_infer, by_v2_json, by_binary)):
        array = random_array(datatype, (100, 700), seed)
        assert way(gateway, datatype, array) == to_bytes(array), way.__name__
    assert gateway.metric("shm_requests_total", model="echo") >= before + 4


@pytest.mark.parametrize("padding", [0, 2000])
@pytest.mark.parametrize(
    ("datatype", "value", "phrase"),
    [
        ("UINT8", "300", "300 does not fit UINT8 (0 to 255)"),
        ("INT32", "4294967297", "does not fit INT32"),
        ("INT32", "1.5", "not a whole number"),
        ("INT32", "true", "not a whole number"),
        ("FP32", "null", "not a number"),
        ("FP32", "1e39", "does not fit FP32"),
        ("FP64", "1e999", "does not fit FP64"),
        ("FP32", "[1]", "ragged"),
    ],
)
def test_both_routes_refuse_what_would_change(gateway, datatype, value, phrase, padding):
    row = f"[{'1,' * (padding + 1)}{value}]"
    entry = f'"name": "{datatype}", "datatype": "{datatype}", "shape": [1, {padding + 2}]'
    for path, body in (
        ("/infer", f'{{"model": "echo", "inputs": {{"{datatype}": [{row}]}}}}'),
        ("/v2/models/echo/infer", f'{{"inputs": [{{{entry}, "data": {row}}}]}}'),
    ):
        reply = gateway.http.post(path, content=body)
        assert_error(
            reply, 400, "invalid_request", f'input "{datatype}"', f"[{padding + 1}]", phrase
        )
