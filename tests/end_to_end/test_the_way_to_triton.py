"""The connections to Triton, and the facts about it that the gateway relies on."""

import mmap
import os

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.protocol.model import Model
from gateway.protocol.tensor import Request, Tensor
from gateway.shm.files import OwnedFile
from gateway.triton import wire
from tests.support import repository as models
from tests.support.client import arrays, fp32_request
from tests.support.servers import Gateway, Triton, wait_for


def connections(gateway, triton):
    (worker,) = gateway.workers()
    found = worker.net_connections()
    return {c.laddr.port for c in found if c.raddr and c.raddr.port == triton.grpc_port}


def test_each_channel_is_one_lasting_connection(gateway, triton):
    before = wait_for(lambda: len(found := connections(gateway, triton)) == 2 and found)
    for _ in range(20):
        assert gateway.infer("puppet", {"X": [1]}).status_code == 200
    assert connections(gateway, triton) == before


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
