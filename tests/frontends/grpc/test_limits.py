"""Bad, oversized and unread messages. None of these goes to Triton's own port."""

import contextlib
import socket

import grpc
import numpy as np
import psutil
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2 as pb

from benchmarks.measure import MIB, peak_bytes, reset_peak
from gateway.frontends.grpc.protobuf import field_prefix
from tests.support.grpc_calls import (
    HEALTH_CHECK,
    SERVICE,
    GrpcGateway,
    Port,
    details,
    fails,
    floats,
    output,
    request,
)
from tests.support.repository import ModelSource, puppet, tensor
from tests.support.servers import Triton, wait_for

pytestmark = pytest.mark.slow

BODY = 8 * MIB


@pytest.fixture(scope="module")
def tight(triton, tmp_path_factory):
    limits = {
        "max_body_bytes": BODY,
        "max_queued_bytes": 32 * MIB,
        "max_json_values": 50_000,
        "download_timeout_ms": 1000,
        "upload_timeout_ms": 2000,
    }
    with GrpcGateway(tmp_path_factory.mktemp("tight"), triton, limits=limits) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log()


@pytest.fixture
def port(tight):
    with Port(tight) as connection:
        yield connection


def typed(datatype, shape, **contents):
    message = request("echo")
    message.inputs.add(name=datatype, datatype=datatype, shape=shape, contents=contents)
    return message


def changed(message, **more):
    message.MergeFrom(pb.ModelInferRequest(**more))
    return message


def raw(datatype, shape, data):
    return request("echo", {datatype: (datatype, shape, data)})


@pytest.mark.parametrize(
    ("message", "phrase"),
    [
        (raw("FP32", [2**40, 2**20], b"1234"), "but 4 were sent"),
        (raw("FP32", [2**62, 4], b""), "but 0 were sent"),
        (raw("FP32", [-1, 1], b"1234"), "whole numbers from 0"),
        (raw("FP32", [2**40, 0], b""), "empty but declares"),
        (raw("FP32", [1] * 1000, b"1234"), "up to 32"),
        (raw("BYTES", [2**40, 1], b"\0\0\0\0"), "ends inside element 1"),
        (raw("BYTES", [1, 1], b"\xff\xff\xff\xffab"), "ends inside element 0"),
        (raw("BOOL", [1, 1], b"\2"), "0 or 1"),
        (typed("UINT8", [1, 2], uint_contents=[1, 300]), "[1]: 300 does not fit UINT8"),
        (typed("INT16", [1, 1], int_contents=[-40_000]), "does not fit INT16"),
        (typed("FP32", [2**40, 1], fp32_contents=[1]), "has 1"),
        (typed("FP32", [1, 1], fp64_contents=[1]), "go in fp32_contents"),
        (typed("FP16", [1, 1], fp32_contents=[1]), "go in raw_input_contents"),
        (typed("FP32", [1, 1]), "has no data"),
        (changed(typed("INT8", [1, 1], int_contents=[1]), raw_input_contents=[b"1"]), "two ways"),
        (changed(floats("puppet", [1]), raw_input_contents=[b""]), "2 entries"),
        (changed(floats("puppet", [1]), parameters={"unset": {}}), "has no value"),
        (changed(floats("puppet", [1]), outputs=[{"name": "y"}]), 'did you mean "Y"'),
        (floats("puppet", [1], text="a\0b"), "NUL"),
        (floats("", [1]), "model_name is empty"),
        (floats("m" * 2000, [1]), "longer than 1024"),
        (b"\x0a\x02\xff\xff", "not a valid ModelInferRequest"),
        (floats("puppet", [1] * 100_000).SerializeToString()[:-1], "cut short"),
        (b"\x7b" * 100_000, "not a valid"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_bad_message_is_refused_with_its_cause_and_a_stream_goes_on(port, message, phrase):
    with fails("INVALID_ARGUMENT", "invalid_request", phrase):
        port.send_bytes(message if type(message) is bytes else message.SerializeToString())
    refused, served = port.stream(message, floats("puppet", [2]))
    assert phrase in refused.error_message and output(served, "Y") == [2]


@pytest.mark.parametrize("place", ["request", "input", "input without data", "output"])
def test_a_shared_memory_region_is_refused_wherever_it_is_named(port, place):
    message = floats("puppet", [1])
    if place == "input without data":
        del message.raw_input_contents[:]
    named = {"request": message, "output": message.outputs.add(name="Y")}
    named.get(place, message.inputs[0]).parameters["shared_memory_region"].string_param = "other"
    with fails("PERMISSION_DENIED", "forbidden", "manages shared memory"):
        port.infer(message)


def test_a_call_without_a_message_or_with_a_damaged_one(port):
    for method in ("ModelInfer", "ModelConfig"):
        with fails("INVALID_ARGUMENT", "invalid_request", "no message"):
            port.channel.stream_unary(f"{SERVICE}/{method}")(iter([]))
        with fails("INVALID_ARGUMENT", "invalid_request", "not a valid"):
            port.send_bytes(b"\xff", method)


def test_an_error_in_any_script_fits_the_trailers(port):
    with fails("NOT_FOUND", "model_error", "😀"):
        port.infer(floats("puppet", [1], status="NOT_FOUND", message="😀" * 5000))


def of_size(size):
    message = request("file", {"FILE": np.ones(size, np.uint8)})
    return request("file", {"FILE": np.ones(2 * size - message.ByteSize(), np.uint8)})


def test_a_message_may_be_as_large_as_the_limit(port):
    assert of_size(BODY).ByteSize() == BODY and port.infer(of_size(BODY)).outputs
    with fails("RESOURCE_EXHAUSTED", "too_large", "limits.max_body_bytes"):
        port.infer(of_size(BODY + 1))
    refused, served = port.stream(of_size(BODY + 1), of_size(1000))
    assert details(refused)["code"] == "too_large" and not served.error_message
    with fails("RESOURCE_EXHAUSTED", None, "larger than max"):
        port.infer(of_size(2 * BODY))


def test_messages_that_would_swell_in_memory_are_refused_first(tight, port):
    empty_inputs = field_prefix(pb.ModelInferRequest.INPUTS_FIELD_NUMBER, 0) * (BODY // 2)
    before = reset_peak(tight.workers())
    with fails("RESOURCE_EXHAUSTED", "too_large", "limits.max_json_values"):
        port.send_bytes(empty_inputs)
    with fails("RESOURCE_EXHAUSTED"):
        port.send_bytes(bytes(200 * MIB), compression=grpc.Compression.Gzip)
    assert peak_bytes(tight.workers()) - before < 100 * MIB


def test_uploads_on_many_connections_are_refused_once_they_fill_the_memory(tight, port):
    """Each sends all but the end of a large message, as raw HTTP/2."""

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"{SERVICE}/ModelInfer",
        ":authority": "test",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items()).encode()
    opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"") + frame(1, 4, 1, block)
    opening += frame(0, 0, 1, b"\0" + BODY.to_bytes(4))

    def upload(connection):
        """Keeps to the stream's window, which the server's WINDOW_UPDATE frames open."""
        connection.sendall(opening)
        sent, allowed = 0, 60_000
        with connection.makefile("rb") as frames:
            while sent < BODY - MIB:
                if sent + 16_000 <= allowed:
                    connection.sendall(frame(0, 0, 1, bytes(16_000)))
                    sent += 16_000
                    continue
                head = frames.read(9)
                payload = frames.read(int.from_bytes(head[:3]))
                if head[3:5] == b"\4\0":
                    connection.sendall(frame(4, 1, 0, b""))
                    allowed += MIB - 65_535
                elif head[3] == 8 and head[8]:
                    allowed += int.from_bytes(payload)
                elif head[3] in (1, 3):  # the call's status
                    return

    before, shed = reset_peak(tight.workers()), tight.metric("shed_total", reason="bytes")
    with contextlib.ExitStack() as stack:
        for _ in range(60):
            address = ("127.0.0.1", tight.grpc_port)
            upload(stack.enter_context(socket.create_connection(address, timeout=30)))
        assert port.infer(floats("puppet", [1])).outputs
        wait_for(lambda: tight.metric("shed_total", reason="bytes") > shed + 30)
    assert peak_bytes(tight.workers()) - before < 250 * MIB


def test_metadata_has_a_limit(port):
    assert port.infer(floats("puppet", [1]), metadata=[("x-long", "a" * 15_000)]).outputs
    with fails("RESOURCE_EXHAUSTED", None, "metadata"):
        port.infer(floats("puppet", [1]), metadata=[("x-long", "a" * 17_000)])


def test_stalled_health_calls_do_not_hold_up_a_probe(tight, port):
    with Port(tight) as other, other.stalled(HEALTH_CHECK, 20):
        check = health_pb2_grpc.HealthStub(port.channel).Check
        assert check(health_pb2.HealthCheckRequest(), timeout=5).status == 1


def test_stalled_uploads_give_up_their_turns(port):
    with port.stalled(f"{SERVICE}/ModelInfer", 4, timeout=100):
        assert port.infer(floats("puppet", [1]), timeout=20).outputs
        assert port.stub.ModelReady(pb.ModelReadyRequest(name="puppet"), timeout=20).ready


def test_replies_behind_a_slow_request_leave_room_for_other_callers(tmp_path):
    tensors = tensor("input", "COUNT", "INT32", [1]) + tensor("output", "Y", "UINT8", [-1])
    models = {"puppet": puppet(), "filler": ModelSource("filler", tensors + "max_batch_size: 1")}
    large = request("filler", {"COUNT": np.array([[MIB]], np.int32)})
    limits = {"max_body_bytes": BODY, "max_queued_bytes": 32 * MIB}
    with (
        Triton(tmp_path / "triton", models) as triton,
        GrpcGateway(tmp_path, triton, limits=limits) as gateway,
        Port(gateway) as port,
        port.open_stream() as (send, responses),
    ):
        port.infer(large)
        filler = next(each for each in triton.family() if "/filler/" in " ".join(each.cmdline()))
        filler.suspend()
        triton.control("puppet").set("hang")
        try:
            for message in (floats("puppet", [1]), *[large] * 40, None):
                send(message)
            wait_for(lambda: gateway.metric("queued_bytes") > 2 * MIB)
            assert all(port.stub.ServerLive(pb.ServerLiveRequest()).live for _ in range(100))
        finally:
            filler.resume()
        assert all(port.infer(large, timeout=5).outputs for _ in range(20))
        triton.control("puppet").clear("hang")
        assert [item.error_message for item in responses] == [""] * 41


def test_a_stream_reads_no_more_than_256_requests_ahead(tight, triton, port):
    def held():
        return tight.metric("queued_bytes") // floats("puppet", [0]).ByteSize()

    triton.control("puppet").set("hang")
    with port.open_stream() as (send, responses):
        try:
            for number in range(400):
                send(floats("puppet", [number]))
            wait_for(lambda: held() >= 256)
            assert port.infer(floats("signs", [1])).outputs
            wait_for(lambda: held() == 256)
        finally:
            triton.control("puppet").clear("hang")
        assert [output(next(responses), "Y")[0] for _ in range(400)] == list(range(400))


def test_large_requests_on_a_stream_wait_for_room_instead_of_being_refused(port):
    items = port.stream(*[of_size(2 * MIB)] * 30)
    assert [item.error_message for item in items] == [""] * 30


SMALL_WINDOW = ("grpc.http2.bdp_probe", 0)


def test_a_stream_that_is_not_read_holds_little_and_is_then_ended(tight, triton):
    dropped = tight.metric("dropped_replies_total")
    with Port(tight, SMALL_WINDOW) as port, port.open_stream() as (send, responses):
        before = reset_peak(tight.workers())
        send(request("counter", id="unread", count=2000, padding=50_000, pause_ms=1))
        wait_for(lambda: tight.metric("dropped_replies_total") > dropped)
        assert peak_bytes(tight.workers()) - before < 30 * MIB
        wait_for(lambda: not tight.metric("queued_bytes"))
        with fails("DEADLINE_EXCEEDED", "slow_body", "limits.download_timeout_ms"):
            list(responses)


def test_a_reader_that_stops_loses_its_memory_to_others(tight, port):
    def connections():
        found = tight.workers()[0].net_connections()
        return [
            c for c in found if c.laddr.port == tight.grpc_port and c.status != psutil.CONN_LISTEN
        ]

    large = request("counter", count=3, padding=4 * MIB)
    with Port(tight, SMALL_WINDOW) as stopped, stopped.open_stream() as (send, responses):
        send(large)
        wait_for(lambda: tight.metric("queued_bytes") > 16 * MIB)
        assert [item.error_message for item in port.stream(large)] == [""] * 3
        wait_for(lambda: not tight.metric("queued_bytes") and len(connections()) == 1)
        with fails("UNAVAILABLE"):
            list(responses)


def test_a_higher_size_limit_applies_without_a_restart_and_streams_go_on(tight, port):
    def is_served():
        with contextlib.suppress(grpc.RpcError), Port(tight) as new:
            return new.infer(of_size(2 * BODY))

    config = tight.folder / "gateway.yaml"
    settings = yaml.safe_load(config.read_text())
    settings["limits"]["max_body_bytes"] = 2 * BODY
    with port.open_stream() as (send, responses):
        send(floats("puppet", [1]))
        next(responses)
        config.write_text(yaml.safe_dump(settings))
        wait_for(is_served, every=0.25)
        send(floats("puppet", [2]))
        assert output(next(responses), "Y") == [2]
