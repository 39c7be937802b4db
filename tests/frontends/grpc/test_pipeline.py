"""What holds over HTTP holds over gRPC: deadlines, hang-ups, merging, splitting and the rest."""

import json

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from gateway import errors
from tests.support.grpc_calls import details, fails, floats, output, request
from tests.support.servers import wait_for


def logged(gateway, request_id):
    lines = wait_for(lambda: [x for x in gateway.log_lines() if x.get("request_id") == request_id])
    return lines[0]["code"]


def named(request_id, *more):
    return {"metadata": [("x-request-id", request_id), *more]}


def test_every_error_has_a_grpc_status_of_its_own_kind():
    for kind in errors.GatewayError.__subclasses__():
        assert grpc.StatusCode[kind.grpc_status] is not grpc.StatusCode.OK
        assert (kind.grpc_status == "INTERNAL") == (kind.code in ("internal", "model_error"))


def test_the_request_id_and_forwarded_metadata_reach_the_model_and_the_log(grpc_gateway, ours):
    options = named("r-1", ("x-team", "search"), ("x-other-bin", b"\xff"))
    reply, call = ours.stub.ModelInfer.with_call(request("parameters"), **options)
    assert json.loads(reply.raw_output_contents[0][4:]) == {"x-team": "search", "id": "r-1"}
    trailers = dict(call.trailing_metadata())
    assert (reply.id, trailers["x-request-id"]) == ("", "r-1")
    assert "triton;dur=" in trailers["server-timing"]
    assert logged(grpc_gateway, "r-1") == "ok"
    with fails("INVALID_ARGUMENT", "invalid_request", "high, normal or low"):
        ours.infer(request("parameters"), **named("r-2", ("x-priority", "urgent")))


def test_the_calls_deadline_is_the_requests(grpc_gateway, ours):
    with pytest.raises(grpc.RpcError) as caught:
        ours.infer(floats("puppet", [1], sleep_ms=700), timeout=0.5, **named("late"))
    assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert logged(grpc_gateway, "late") == "deadline_exceeded"
    wait_for(lambda: not grpc_gateway.metric("inflight_requests", model="puppet"))
    with fails("DEADLINE_EXCEEDED", "deadline_exceeded", "100 ms passed", "x-timeout-ms"):
        stated = named("stated", ("x-timeout-ms", "100"))
        ours.infer(floats("puppet", [1], sleep_ms=200), timeout=60, **stated)


def test_a_cancelled_call_leaves_the_queue(grpc_gateway, triton, ours):
    control = triton.control("puppet")
    control.set("hang")
    try:
        ahead = [ours.stub.ModelInfer.future(floats("puppet", [1])) for _ in range(40)]
        wait_for(lambda: grpc_gateway.metric("queued_requests", model="puppet"))
        before = grpc_gateway.metric("requests_total", model="puppet", code="cancelled")
        leaving = ours.stub.ModelInfer.future(floats("puppet", [1]), **named("leaving"))
        kinds = "queued_requests", "inflight_requests"
        wait_for(lambda: sum(grpc_gateway.metric(kind, model="puppet") for kind in kinds) >= 41)
        leaving.cancel()
        assert logged(grpc_gateway, "leaving") == "cancelled"
    finally:
        control.clear("hang")
    assert all(call.result() for call in ahead)
    assert "leaving" not in control.lines()
    assert grpc_gateway.metric("requests_total", model="puppet", code="cancelled") == before + 1


def test_a_cancelled_stream_cancels_its_requests_in_triton(grpc_gateway, triton, ours):
    with ours.open_stream(**named("cut")) as (send, responses):
        send(request("counter", count=100_000, pause_ms=5))
        next(responses)
    assert logged(grpc_gateway, "cut.1") == "cancelled"
    wait_for(lambda: "cut.1:cancelled" in triton.control("counter").lines())


def test_requests_are_merged_and_each_gets_its_own_rows(grpc_gateway, ours):
    def vector(number):
        return request("batch", {"VECTOR": np.full((1, 2), number, np.float32)})

    calls = [ours.stub.ModelInfer.future(vector(number)) for number in range(300)]
    streamed = ours.stream(*map(vector, range(600)))  # more than a stream holds at once
    for replies in ([call.result() for call in calls], streamed):
        found = [output(reply, "VECTOR") for reply in replies]
        assert found == [[[number, number]] for number in range(len(replies))]
    assert len(streamed) == 600

    def merged(sample):
        return grpc_gateway.metric(f"merged_call_requests_{sample}", model="batch")

    wait_for(lambda: merged("sum") > merged("count") + 100)


def test_a_large_batch_is_split_and_large_tensors_use_shared_memory(grpc_gateway, ours):
    rows = np.arange(20 * 50_000, dtype=np.float32).reshape(20, -1)
    assert output(ours.infer(request("batch", {"VECTOR": rows})), "VECTOR") == rows.tolist()
    wait_for(lambda: grpc_gateway.metric("shm_requests_total", model="batch") >= 3)


def test_small_steps_of_a_sequence_do_not_overtake_large_ones(ours):
    def step(number):
        ends = {"sequence_start": number == 1, "sequence_end": number == 12}
        padding = " " * (5_000_000 if number % 3 == 1 else 0)
        x = {"X": np.array([[number]], np.int32)}
        return request("total", x, sequence_id=77, padding=padding, **ends)

    totals = [output(item, "TOTAL")[0][0] for item in ours.stream(*map(step, range(1, 13)))]
    assert totals == np.cumsum(range(1, 13)).tolist()


def test_a_decoupled_request_does_not_wait_for_an_earlier_one(ours):
    with ours.open_stream() as (send, responses):
        send(request("counter", id="stalled", stall_at=0))
        send(floats("puppet", [1], id="plain"))
        send(request("counter", id="quick"))
        assert {next(responses).infer_response.id for _ in range(2)} == {"plain", "quick"}


def test_a_deadline_in_the_metadata_holds_for_each_request_of_a_stream(ours):
    messages = request("counter", id="stalled", count=2, stall_at=1), request("counter", id="b")
    items = ours.stream(*messages, metadata=[("x-timeout-ms", "700")])
    assert (items[-1].infer_response.id, details(items[-1])["code"]) == (
        "stalled",
        "deadline_exceeded",
    )
    assert [bool(item.error_message) for item in items] == [False, False, True]


def test_with_triton_grpc_error_the_first_error_ends_the_stream(ours):
    with ours.open_stream(metadata=[("triton_grpc_error", "true")]) as (send, responses):
        for name in ("puppet", "nothing", "puppet"):
            send(floats(name, [1]))
        assert output(next(responses), "Y") == [1]
        with fails("NOT_FOUND", "not_found"):
            next(responses)


def test_health_and_reflection(ours):
    health = health_pb2_grpc.HealthStub(ours.channel)
    for service in ("", "liveness", "inference.GRPCInferenceService"):
        reply = health.Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING
    with fails("NOT_FOUND", "not_found"):
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    database = ProtoReflectionDescriptorDatabase(ours.channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    config = services["inference.GRPCInferenceService"].methods_by_name["ModelConfig"].output_type
    assert "max_batch_size" in config.fields_by_name["config"].message_type.fields_by_name
    assert "grpc.health.v1.Health" in services
