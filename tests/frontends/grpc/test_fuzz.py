"""Damaged messages decode to consistent tensors or are refused; nothing else may be raised."""

import random

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb

from gateway.errors import GatewayError
from gateway.frontends.grpc import control, protobuf, status
from gateway.frontends.grpc.codec import GrpcCodec
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Reply, byte_size, pack_elements
from gateway.triton import wire
from tests.support.damage import ROUNDS
from tests.support.grpc_calls import floats, output, request

TYPES = ("FP32", "INT8", "UINT64", "BOOL", "BYTES")
SPECS = {name: TensorSpec(name, name, (-1, -1), optional=True) for name in TYPES}
MODEL = Model("echo", "1", SPECS, SPECS)
SPLINTERS = [
    b"",
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff" * 9 + b"\1",
    b"\x2a\0",
    b"\x3a\0",
    b"\x0b",
]
LENGTHS = [-1, 0, 1, 2, 3, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]


def valid(kind):
    inputs = {
        "FP32": np.ones((1, 2), np.float32),
        "BOOL": np.ones((2, 1), bool),
        "BYTES": ("BYTES", [1, 2], pack_elements([b"ab", b""])),
    }
    message = request("echo", inputs if kind == "raw" else {}, "a", p=0.5, q="é", sequence_id=3)
    if kind == "typed":
        for name, contents in {
            "FP32": {"fp32_contents": [1, 2]},
            "INT8": {"int_contents": [1, -2]},
            "UINT64": {"uint64_contents": [1, 2**63]},
            "BOOL": {"bool_contents": [True, False]},
            "BYTES": {"bytes_contents": [b"ab", b""]},
        }.items():
            message.inputs.add(name=name, datatype=name, shape=[1, 2], contents=contents)
    message.outputs.add(name="FP32").parameters["classification"].int64_param = 1
    return message.SerializeToString(deterministic=True)


def damage(data, rng):
    if rng.random() < 0.3:  # a message that is well formed, and lies
        message = pb.ModelInferRequest.FromString(data)
        entry = rng.choice(message.inputs)
        entry.shape[:] = rng.choices(LENGTHS, k=rng.choice([0, 2, 2, 2, 3]))
        entry.datatype = rng.choice([entry.datatype] * 9 + [*TYPES])
        return message.SerializeToString(deterministic=True)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        splinter = rng.choice([rng.randbytes(1), rng.choice(SPLINTERS)])
        data = data[:at] + splinter + data[at + rng.choice([0, len(splinter), len(splinter), 8]) :]
    return data


def run(data):
    codec = GrpcCodec(data, 10_000, on_stream=True)
    decoded = codec.decode(MODEL, "id")
    for tensor in decoded.inputs:
        assert byte_size(tensor.datatype, tensor.shape, tensor.data()) == tensor.size
    wire.to_message(decoded, MODEL, codec.version).SerializeToString()
    reply = pb.ModelInferResponse.FromString(
        b"".join(codec.encode(Reply("1", decoded.inputs)).chunks)
    )
    assert reply.raw_output_contents == [bytes(tensor.data()) for tensor in decoded.inputs]


@pytest.mark.parametrize("walked", [False, True], ids=["small", "as if large"])
@pytest.mark.parametrize("kind", ["raw", "typed"])
def test_damaged_messages(kind, walked, monkeypatch):
    if walked:
        monkeypatch.setattr(protobuf, "SMALL_MESSAGE", 0)
    data, rng, refused = valid(kind), random.Random(kind), 0
    run(data)
    for _ in range(ROUNDS):
        damaged = damage(data, rng)
        try:
            run(damaged)
        except GatewayError as error:
            assert 400 <= error.status < 500
            status.stream_error(error, "id", protobuf.request_id(damaged))
            refused += 1
    assert ROUNDS / 4 < refused < ROUNDS


def test_a_large_message_is_read_as_protobuf_itself_reads_it(monkeypatch):
    monkeypatch.setattr(protobuf, "SMALL_MESSAGE", 0)
    data, rng, read = valid("raw"), random.Random(0), 0
    for _ in range(ROUNDS):
        damaged = damage(data, rng)
        try:
            message, raw = protobuf.parse_inference(damaged, 10_000)
        except GatewayError:
            continue
        message.raw_input_contents.extend(map(bytes, raw))
        expected = pb.ModelInferRequest.FromString(damaged)
        assert str(message) == str(expected)
        read += 1
    assert read > ROUNDS / 4


def test_a_gateway_answers_damaged_messages_and_serves_on(grpc_gateway, ours):
    rng, rounds = random.Random(1), ROUNDS // 20
    messages = [damage(valid(rng.choice(["raw", "typed"])), rng) for _ in range(rounds)]
    assert len(ours.stream(*messages)) == rounds
    for data in messages:
        try:
            ours.send_bytes(data, rng.choice(["ModelInfer"] * 4 + [*control.ANSWERS]))
        except grpc.RpcError as error:
            assert dict(error.trailing_metadata())["code"] != "internal", data
    assert output(ours.infer(floats("puppet", [1])), "Y") == [1]
    assert not grpc_gateway.metric("requests_total", code="internal")
