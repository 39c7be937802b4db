"""The connections to Triton, and the facts about it that the gateway relies on."""

import asyncio
import mmap
import os
import sys
from itertools import pairwise

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.config.settings import TritonTls
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request, Tensor
from gateway.triton import wire
from gateway.triton.channels import Channels
from gateway.triton.shm.files import OwnedFile
from tests.support import repository as models
from tests.support.client import arrays, assert_error, fp32_request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow


def connections(gateway, triton):
    (worker,) = gateway.workers()
    found = worker.net_connections()
    return {c.laddr.port for c in found if c.raddr and c.raddr.port == triton.grpc_port}


def test_each_channel_is_one_lasting_connection(gateway, triton):
    before = wait_for(lambda: len(found := connections(gateway, triton)) == 2 and found)
    for _ in range(20):
        assert gateway.infer("puppet", {"X": [1]}).status_code == 200
    assert connections(gateway, triton) == before


async def test_small_calls_share_a_channel_for_a_while_and_large_ones_take_turns(triton):
    channels = Channels(triton.address, "", 2, TritonTls())
    while len({channels.next_ready(), channels.next_ready()} - {None}) < 2:
        await asyncio.sleep(0.01)
    small = [channels.take(100) for _ in range(200)]
    large = [channels.take(10**6) for _ in range(10)]
    await channels.close()
    assert 2 <= sum(a is not b for a, b in pairwise(small)) <= 5
    assert all(a is not b for a, b in pairwise(large))


def test_calls_that_are_never_answered_lose_their_permit_and_memory_and_prove_nothing(tmp_path):
    def health():
        (replica,) = gateway.http.get("/health/deep").json()["replicas"].values()
        return replica["models"]["puppet"]

    with Triton(tmp_path / "triton", {"puppet": models.puppet()}) as triton:
        gateway = Gateway(tmp_path, triton, max_timeout_ms=2500, health={"hung_after_ms": 2500})
        hasten = "import gateway.routing.dispatcher as f, uvicorn; f._GIVE_UP_AFTER = 1"
        serve = f"uvicorn.run('gateway.app:create_app', factory=True, port={gateway.port})"
        gateway.command = [sys.executable, "-c", f"{hasten}; {serve}"]
        with gateway:
            triton.control("puppet").set("hang")
            request = fp32_request(np.ones(10**5))
            request["headers"]["X-Timeout-Ms"] = "9000"
            reply = gateway.http.post("/v2/models/puppet/infer", **request)
            assert_error(reply, 504, "deadline_exceeded", "of 2500 ms", "max_timeout_ms")
            wait_for(lambda: gateway.metric("inflight_requests") == 0)
            assert gateway.metric("shm_reserved_bytes") == 0
            assert gateway.metric("shm_fallbacks_total") == 0
            after_the_probe = wait_for(lambda: (found := health())["last_error"] and found)
            assert "never answered" in after_the_probe["last_error"]
            assert after_the_probe["state"] == "hung"


def test_hundreds_of_megabytes_pass_inline(tmp_path):
    x = np.arange(52_000_000, dtype=np.float32)
    settings = {"limits": {"max_body_bytes": "256MiB"}, "shm": {"mode": "off"}}
    with (
        Triton(tmp_path / "triton", {"puppet": models.puppet()}) as triton,
        Gateway(tmp_path, triton, **settings) as gateway,
    ):
        reply = gateway.http.post("/v2/models/puppet/infer", **fp32_request(x))
    assert np.array_equal(arrays(reply)["Y"], x)


def test_triton_writes_into_a_slot_after_the_call_has_timed_out(triton):
    """Why a unary call is never cancelled, and why its slot is held until Triton answers."""
    file, control = OwnedFile(), triton.control("puppet")
    os.ftruncate(file.fd, 4)
    request = Request([Tensor("X", "FP32", (1,), [b"late"])], {"Y": {}}, id="late-write")
    request.outputs["Y"] = {"shared_memory_region": file.name, "shared_memory_byte_size": 4}
    message = wire.to_message(request, Model("puppet", "1", {}, {}), "")
    with grpc.insecure_channel(triton.address) as channel, mmap.mmap(file.fd, 4) as memory:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        region = {"name": file.name, "key": f"/{file.name}", "byte_size": 4}
        stub.SystemSharedMemoryRegister(service_pb2.SystemSharedMemoryRegisterRequest(**region))
        control.set("hang")
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            stub.ModelInfer(message, timeout=0.5)
        assert memory[:] == bytes(4)
        control.clear("hang")
        wait_for(lambda: memory[:] == b"late")
    file.remove()
