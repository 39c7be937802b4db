"""Triton 2.73's front ends refuse shared memory with the status of a broken connection."""

import re

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.doctor.test_doctor import examine
from tests.support.servers import Gateway, Triton, wait_for
from tests.support.signs import noise, split
from tests.triton.shm.test_fallbacks import MODELS, assert_falls_back, last_change, own_dev_shm

WORDS = "Shared memory is not supported in this server configuration"
FIX = "shm.mode: off"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS) as server:
        yield server


def test_these_are_the_newer_front_ends(triton):
    message = service_pb2.SystemSharedMemoryRegisterRequest(name="r", key="/r", byte_size=1)
    with (
        grpc.insecure_channel(triton.address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        service_pb2_grpc.GRPCInferenceServiceStub(channel).SystemSharedMemoryRegister(message)
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
    assert WORDS in caught.value.details()


def test_the_refusal_is_counted_and_logged_once_with_tritons_words(triton, tmp_path):
    with Gateway(tmp_path, triton) as gateway:
        assert_falls_back(gateway, "disabled", FIX)
        assert gateway.log().count(WORDS) == 1


def test_the_refusal_is_remembered(triton, tmp_path):
    with Gateway(tmp_path, triton, prefix=own_dev_shm("size=64m")) as gateway:
        split(gateway, noise(0))
        before = last_change(gateway)
        for seed in range(10):
            split(gateway, noise(seed))
        assert last_change(gateway) == before


def test_required_is_not_ready_and_says_why(triton, tmp_path):
    gateway = Gateway(tmp_path, triton, shm={"mode": "required"}).start(ready=False)
    try:
        wait_for(lambda: "switched off" in gateway.http.get("/health/ready").text)
        assert gateway.status("ready") == 503
    finally:
        gateway.__exit__()


@pytest.mark.parametrize(
    ("mode", "result", "code"), [("auto", "note", 0), ("required", "failed", 1)]
)
def test_doctor_says_why(triton, tmp_path, mode, result, code):
    exit_code, rows = examine(tmp_path, triton, shm={"mode": mode})
    assert re.match(f"{result} .*switched off.*fix: .*{FIX}", rows["shared memory"])
    assert exit_code == code
