"""Calls to a gRPC port with Triton's own messages, for tests that need more than its client."""

import contextlib
import queue

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from gateway.tensors.tensor import DTYPES
from gateway.triton.wire import set_parameter
from tests.support.servers import Gateway, free_port

SERVICE = "/inference.GRPCInferenceService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


class GrpcGateway(Gateway):
    def __init__(self, folder, *tritons, **settings):
        self.grpc_port = free_port()
        self.address = f"127.0.0.1:{self.grpc_port}"
        super().__init__(folder, *tritons, grpc_port=self.grpc_port, **settings)


class Port:
    """One connection to a gateway's or a Triton's gRPC port."""

    def __init__(self, server, *options):
        self.channel = grpc.insecure_channel(server.address, (*OPTIONS, *options))
        self.stub = GRPCInferenceServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def infer(self, message, **options):
        return self.stub.ModelInfer(message, **options)

    def send_bytes(self, data, method="ModelInfer", **options):
        return self.channel.unary_unary(f"{SERVICE}/{method}")(data, **options)

    @contextlib.contextmanager
    def stalled(self, path, count, **options):
        """Calls that never send their message."""
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                silence = queue.SimpleQueue()
                stack.callback(silence.put, None)
                call = self.channel.stream_unary(path).future(iter(silence.get, None), **options)
                stack.callback(call.cancel)
            self.stub.ServerLive(pb.ServerLiveRequest())  # the calls before it have now arrived
            yield

    def stream(self, *messages, **options):
        """All the responses to these requests, which may be messages or bytes."""
        with self.open_stream(**options) as (send, responses):
            for message in (*messages, None):
                send(message)
            return list(responses)

    @contextlib.contextmanager
    def open_stream(self, **options):
        """A function that sends a request, or None to end the input; and the responses."""
        requests = queue.SimpleQueue()
        call = self.channel.stream_stream(
            f"{SERVICE}/ModelStreamInfer",
            lambda each: each if type(each) is bytes else each.SerializeToString(),
            pb.ModelStreamInferResponse.FromString,
        )(iter(requests.get, None), **options)
        try:
            yield requests.put, call
        finally:
            call.cancel()
            requests.put(None)


def request(model, inputs=None, id="", **parameters):
    """`inputs` has an array, or a datatype, a shape and bytes, for each name."""
    message = pb.ModelInferRequest(model_name=model, id=id)
    for name, value in (inputs or {}).items():
        if isinstance(value, np.ndarray):
            datatype = next(each for each, dtype in DTYPES.items() if dtype == value.dtype)
            value = datatype, value.shape, value.tobytes()
        message.inputs.add(name=name, datatype=value[0], shape=value[1])
        message.raw_input_contents.append(value[2])
    for key, value in parameters.items():
        set_parameter(message.parameters, key, value)
    return message


def floats(model, values, **more):
    return request(model, {"X": np.array(values, np.float32)}, **more)


def output(response, name):
    response = getattr(response, "infer_response", response)
    index, entry = next(each for each in enumerate(response.outputs) if each[1].name == name)
    data = response.raw_output_contents[index]
    return np.frombuffer(data, DTYPES[entry.datatype]).reshape(entry.shape).tolist()


def details(item):
    """The parameters of a stream's response, as plain values."""
    parameters = item.infer_response.parameters.items()
    return {key: getattr(x, x.WhichOneof("parameter_choice")) for key, x in parameters}


@contextlib.contextmanager
def fails(status, code=None, *phrases):
    """Yields a dict that then holds the trailing metadata. Only the gateway sends a `code`."""
    trailers = {}
    with pytest.raises(grpc.RpcError) as caught:
        yield trailers
    error = caught.value
    trailers.update(iter(error.trailing_metadata() or ()))
    assert (error.code().name, trailers.get("code")) == (status, code), error.details()
    assert bool(trailers.get("x-request-id")) == bool(code)
    for phrase in phrases:
        assert phrase in error.details()
