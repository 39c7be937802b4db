"""Callers that send or leave unread more than the budget holds."""

import contextlib
import itertools
from statistics import median

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb

from benchmarks.measure import MIB, peak_bytes, reset_peak
from tests.support.grpc_calls import SERVICE, GrpcGateway, Port, details, fails, request
from tests.support.repository import ModelSource, tensor
from tests.support.servers import Triton, wait_for

pytestmark = pytest.mark.slow

MB = 10**6
SLOW, OTHER = ([("authorization", f"Bearer {name}-key-0123456789")] for name in ("slow", "other"))


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    tensors = tensor("input", "COUNT", "INT32", [1]) + tensor("output", "Y", "UINT8", [-1])
    tensors += tensor("input", "LOAD", "UINT8", [-1], "optional: true")
    models = {name: ModelSource("filler", tensors + "max_batch_size: 1") for name in "abc"}
    with Triton(tmp_path_factory.mktemp("triton"), models) as server:
        yield server


@pytest.fixture
def gateway(triton, tmp_path):
    for name in ("slow", "other"):
        (tmp_path / name).write_text(f"{name}-key-0123456789")
    tenants = {name: {"keys_file": str(tmp_path / name)} for name in ("slow", "other")}
    limits = {"max_queued_bytes": 128 * MIB, "download_timeout_ms": 1000}
    with GrpcGateway(tmp_path, triton, limits=limits, tenants=tenants, timeout_ms=60_000) as server:
        yield server
        assert "Traceback" not in server.log()


def asking(count, model="a", sending=0):
    inputs = {"COUNT": np.array([[count]], np.int32)}
    message = request(
        model, inputs | ({"LOAD": np.ones((1, sending), np.uint8)} if sending else {})
    )
    return message


def code_of(receive):
    try:
        response = receive()
    except grpc.RpcError as error:
        return dict(iter(error.trailing_metadata())).get("code", error.code().name)
    return details(response)["code"] if getattr(response, "error_message", "") else "ok"


def flood_of_streams(ports, data):
    """All are open and idle before any of them sends."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(port.open_stream(metadata=SLOW)) for port in ports]
        for port in ports:
            port.stub.ServerLive(pb.ServerLiveRequest())
        for send, _ in streams:
            send(data)
        return [code_of(responses.__next__) for _, responses in streams]


def flood_of_calls(ports, data):
    methods = [port.channel.unary_unary(f"{SERVICE}/ModelInfer") for port in ports]
    return [code_of(call.result) for call in [m.future(data, metadata=SLOW) for m in methods]]


@pytest.mark.parametrize("connections", [1, 48])
@pytest.mark.parametrize("flood", [flood_of_streams, flood_of_calls])
def test_48_messages_of_30_mb_stay_within_bounds_and_spare_idle_streams(
    gateway, flood, connections
):
    data = asking(1, sending=30 * MB).SerializeToString()
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(Port(gateway)) for _ in range(connections)]
        quiet = stack.enter_context(Port(gateway))
        idle = [stack.enter_context(quiet.open_stream(metadata=SLOW)) for _ in range(20)]
        peaks = []
        for _ in range(3):
            reset_peak(gateway.workers())
            codes = flood(ports * (48 // connections), data)
            assert {"ok"} <= set(codes) <= {"ok", "overloaded"}
            peaks.append(peak_bytes(gateway.workers()))
        # On an overloaded host, one flood can run further before the worker gets to stop it.
        assert median(peaks) < 650 * MB and max(peaks) < 1100 * MB
        for send, responses in idle:
            send(asking(1))
            assert code_of(responses.__next__) == "ok"


SMALL_WINDOW = ("grpc.http2.bdp_probe", 0)


def leave_unread(stack, port, count, models, size=20 * MB):
    streams = [stack.enter_context(port.open_stream(metadata=SLOW)) for _ in range(count)]
    for (send, _), model in zip(streams, itertools.cycle(models)):
        send(asking(size, model))
    return [responses for _, responses in streams]


@pytest.mark.parametrize("models", ["a", "abc"])
def test_unread_replies_on_a_shared_connection_end_only_their_tenants_calls(gateway, models):
    with (
        Port(gateway, SMALL_WINDOW) as proxy,
        proxy.open_stream(metadata=OTHER) as (send, responses),
    ):

        def other_is_served():
            send(asking(1))
            assert code_of(responses.__next__) == "ok"
            for model in models:
                assert proxy.infer(asking(20 * MB, model), metadata=OTHER).outputs

        other_is_served()
        with contextlib.ExitStack() as stack:
            unread = leave_unread(stack, proxy, 12, models)
            while not gateway.metric("dropped_replies_total"):
                other_is_served()
            with fails("RESOURCE_EXHAUSTED", "overloaded", "responses unread"):
                proxy.infer(asking(1), metadata=SLOW)
            wait_for(lambda: gateway.metric("shed_total", reason="bytes") > 12 - 6)
            other_is_served()
            assert 20 * MB < gateway.metric("queued_bytes") < 128 * MIB
            assert {code_of(each.__next__) for each in unread} == {"ok", "overloaded"}
        wait_for(lambda: not gateway.metric("queued_bytes"))
        assert proxy.infer(asking(1), metadata=SLOW).outputs


def test_a_shared_connection_is_closed_once_unread_replies_fill_the_budget(gateway):
    """A model's only reply always has room, so these pass the tenant's share."""
    with Port(gateway, SMALL_WINDOW) as proxy, contextlib.ExitStack() as stack:
        assert proxy.stub.ServerMetadata(pb.ServerMetadataRequest(), metadata=OTHER).name
        unread = leave_unread(stack, proxy, 3, "abc", size=45 * MB)
        wait_for(lambda: gateway.metric("queued_bytes") > 135 * MB)
        with Port(gateway) as other:
            while gateway.metric("queued_bytes"):
                assert other.infer(asking(MB), metadata=OTHER).outputs
        assert [code_of(each.__next__) for each in unread] == ["UNAVAILABLE"] * 3
