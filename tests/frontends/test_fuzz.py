"""Damaged requests decode to consistent tensors or are refused; nothing else may be raised."""

import gzip
import io
import json
import random

import numpy as np
import pytest

from gateway.errors import GatewayError
from gateway.frontends.http import compression
from gateway.frontends.infer import multipart
from gateway.frontends.infer.codec import InferCodec, form_body
from gateway.frontends.kserve.codec import V2Codec
from gateway.frontends.kserve.generate import GenerateCodec
from gateway.tensors import json_body, sequence_search
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Reply, byte_size, pack_elements
from gateway.triton import wire
from tests.support.damage import ROUNDS, damage, splice

TYPES = {"F": "FP16", "I": "INT8", "S": "BYTES", "B": "BOOL", "U": "UINT8"}
SPECS = {n: TensorSpec(n, t, (-1,), batched=True, optional=True) for n, t in TYPES.items()}
MODEL = Model("m", "1", SPECS, SPECS, max_batch=4)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def form(**parts):
    head = b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    filed = {name: b'; filename="f"' * (name in TYPES and name != "U") for name in parts}
    return b"".join(head % (n.encode(), filed[n], d) for n, d in parts.items()) + b"--b--\r\n"


def infer(body):
    return InferCodec(json_body.parse(body, 10_000), {}, 0, 10_000)


def in_a_form(body):
    parts = multipart.read_parts(body, "multipart/form-data; boundary=b", 8)
    return InferCodec(form_body(parts, 100), {"model": "m"}, 0, 100)


def v2(body):
    return V2Codec("m", "", [body[:50], body[50:]], body.find(b"\n") + 1 or None, 10_000)


EXTRAS = {"id": "a", "parameters": {"p": 1, "q": 0.5, "sequence_id": 3}}
INPUTS = {"F": [0.5, "NaN"] * 150, "I": [1, 2], "S": ["a", {"b64": "/w=="}], "B": [True]}
V2_BODY = {
    "inputs": [
        {"name": "I", "datatype": "INT8", "shape": [1, 2], "data": [1, 2]},
        {"name": "S", "datatype": "BYTES", "shape": [1, 2], "parameters": {"binary_data_size": 11}},
        {"name": "B", "datatype": "BOOL", "shape": [1, 1], "parameters": {"binary_data_size": 1}},
    ],
    "outputs": [{"name": "I", "parameters": {"binary_data": True, "classification": 1}}],
}
SIMPLE = json.dumps(
    {"model": "m", "version": 1, "timeout_ms": 5, "outputs": ["F"], "inputs": INPUTS, **EXTRAS}
).encode()
CASES = {
    "infer": (infer, SIMPLE),
    "gzip": (lambda b: infer(b"".join(compression.inflate([b], "gzip"))), gzip.compress(SIMPLE)),
    "v2": (
        v2,
        json.dumps(V2_BODY | EXTRAS).encode() + b"\n" + pack_elements([b"ab", b"c"]) + b"\1",
    ),
    "generate": (lambda b: GenerateCodec("m", "", b, 10_000), json.dumps(INPUTS | EXTRAS).encode()),
    "form": (
        in_a_form,
        form(F=npy(np.ones(2)), I=npy(np.ones(2, "f4")), S=npy(np.array(["é"])), U=b"[1]", id=b"a"),
    ),
}


def run(parse, body):
    codec = parse(body)
    request = codec.decode(MODEL, "id")
    for tensor in request.inputs:
        assert byte_size(tensor.datatype, tensor.shape, tensor.data()) == tensor.size
    wire.to_message(request, MODEL, codec.version).SerializeToString()
    codec.encode(Reply("1", request.inputs))


@pytest.mark.parametrize("case", CASES)
def test_damaged_requests(case):
    parse, body = CASES[case]
    run(parse, body)
    rng, refused = random.Random(case), 0
    for _ in range(ROUNDS):
        try:
            run(parse, damage(body, rng))
        except GatewayError as error:
            assert 400 <= error.status < 500
            json.loads(error.body("id"))["error"].encode()
            refused += 1
    assert ROUNDS / 4 < refused < ROUNDS


def test_the_search_never_rules_out_the_sequence_of_a_damaged_body(monkeypatch):
    monkeypatch.setattr(sequence_search, "SLICE_BYTES", 16)
    valid = [b'{"model": "m", "parameters": {"sequence_id": %b}}' % n for n in (b"37", b'"ab"')]
    splinters = [b" " * 300, b"0", b".0", b"e0", b"\\u0061", b"\\/", b"\xc3\xa9", b"-", b"\n"]
    rng, steps = random.Random(0), 0
    for _ in range(ROUNDS):
        body = splice(rng.choice(valid), rng, splinters)
        try:
            sequence = infer(body).decode(MODEL, "id").parameters.get("sequence_id")
        except GatewayError:
            continue
        search = sequence_search.SequenceSearch([body])
        while not search.done:
            search.advance()
        assert not sequence or search.could_be(sequence), body
        steps += bool(sequence)
    assert steps > ROUNDS / 100
