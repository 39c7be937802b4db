"""Models that behave as other people's do, and real faults. The benchmark of faults shares them."""

import contextlib
import fcntl
import importlib.metadata
import os
import signal
import tempfile

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.client import events
from tests.support.repository import ModelSource, tensor
from tests.support.servers import wait_for

BATCHING = "max_batch_size: 8 dynamic_batching {}\n"
CACHED = "response_cache { enable: true }\n"
ALL_VERSIONS = "version_policy { all {} }\n"
_CACHES = importlib.metadata.distribution("nvidia-pytriton").locate_file(
    "pytriton/tritonserver/caches"
)
WITH_CACHE = ("--cache-directory", str(_CACHES), "--cache-config", "local,size=1048576")

SIGNAL = {"X": list(range(64))}
BAD_SIGNAL = {"X": [-1] * 64}
TOKENS_A_SECOND = 50


def _parameters(values):
    entry = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}\n'
    return "".join(entry.format(*each) for each in values.items())


def _x_to_y(datatype="FP32", dims=(-1,)):
    return tensor("input", "X", datatype, [*dims]) + tensor("output", "Y", datatype, [*dims])


def checked(more="", datatype="FP32", dims=(-1,), instances=1, **rules):
    return ModelSource("checked", _x_to_y(datatype, dims) + more + _parameters(rules), instances)


def ensembles(count):
    """They share one step, which batches."""
    config = """max_batch_size: 8 ensemble_scheduling { step {
          model_name: "step" model_version: -1
          input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }
        } }"""
    sources = {f"ensemble{n}": ModelSource(None, _x_to_y() + config) for n in range(count)}
    return {"step": checked(BATCHING, seconds=0.005), **sources}


_TEXT = tensor("input", "text_input", "BYTES", [1]) + tensor("output", "text_output", "BYTES", [1])
VLLM = ModelSource(
    "generator",
    _TEXT
    + tensor("input", "sampling_parameters", "BYTES", [1], "optional: true")
    + "model_transaction_policy { decoupled: true }",
)


def llm(more="", **rules):
    config = _TEXT + tensor("input", "max_tokens", "INT32", [1]) + more + _parameters(rules)
    return ModelSource("generator", config, instances=2)


def generate(gateway, model, tokens, **fields):
    return gateway.infer(model, {"text_input": "user: hi", "max_tokens": tokens}, **fields)


@contextlib.contextmanager
def long_stream(gateway, model):
    """Yields the events that follow the first."""
    inputs = {"text_input": "hi", "sampling_parameters": '{"max_tokens": 3000}'}
    body, headers = {"model": model, "inputs": inputs}, {"Accept": "text/event-stream"}
    with gateway.http.stream("POST", "/infer", json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        found = events(response.iter_lines())
        next(found)
        yield found


@contextlib.contextmanager
def frozen(triton):
    server = triton.server()
    server.suspend()
    try:
        yield
    finally:
        server.resume()


@contextlib.contextmanager
def late_statistics(triton):
    """Blocks the one thread that serves Triton's control calls, for at most 45 s.

    Triton is asked to register a region whose file we hold a lease on, so its open() waits.
    """
    with (
        tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="leased-") as file,
        grpc.insecure_channel(triton.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        file.truncate(8)
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # ignored by default, unlike SIGIO
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        name = os.path.basename(file.name)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.SystemSharedMemoryRegister.future(
            service_pb2.SystemSharedMemoryRegisterRequest(name=name, key=f"/{name}", byte_size=8)
        )
        try:
            wait_for(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
            yield
            assert not call.done(), "the control thread was not blocked throughout"
        finally:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            call.exception()
            stub.SystemSharedMemoryUnregister(
                service_pb2.SystemSharedMemoryUnregisterRequest(name=name)
            )


def deep_entry(gateway, model):
    """The status of /health/deep for a model on the only replica, and what it says of it."""
    response = gateway.http.get("/health/deep", params={"model": model})
    (replica,) = response.json()["replicas"].values()
    return response.status_code, replica["models"][model]


def callers_seen(triton, model):
    return sum(not line.startswith("probe") for line in triton.control(model).lines())
