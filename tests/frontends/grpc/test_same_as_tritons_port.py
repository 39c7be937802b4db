"""Sends the same calls to Triton's gRPC port and to the gateway's, and compares the answers."""

import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as client
import tritonclient.grpc.aio as aio_client
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from gateway.tensors.tensor import DTYPES
from tests.support.grpc_calls import details, fails, floats, output, request


@pytest.fixture
def addresses(grpc_gateway, triton):
    return grpc_gateway.address, triton.address


@pytest.fixture
def clients(addresses):
    ours, theirs = map(client.InferenceServerClient, addresses)
    with ours, theirs:
        yield ours, theirs


def inputs(**arrays):
    return [
        client.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def meaning(response):
    """The order of the outputs is not kept by Triton itself."""
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    return (
        (response.model_name, response.model_version, response.id, dict(response.parameters)),
        {entry.name: (entry, data) for entry, data in outputs},
    )


def same(clients, *arguments, **options):
    ours, theirs = (each.infer(*arguments, **options) for each in clients)
    assert meaning(ours.get_response()) == meaning(theirs.get_response())
    return ours


@pytest.mark.parametrize("length", [0, 3, 50_000])
def test_every_datatype_as_raw_contents(clients, length):
    values = np.random.default_rng(0).integers(0, 100, (2, length))
    arrays = {name: values.astype(dtype) for name, dtype in DTYPES.items() if name != "BF16"}
    arrays["BYTES"] = np.array([[b"", b"\xff\0", "é".encode()]], object)
    result = same(clients, "echo", inputs(**arrays), request_id="mine")
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(name), array)


@pytest.mark.parametrize("repeats", [1, 40_000])
@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("INT16", "int_contents", [-32768, 7]),
        ("INT32", "int_contents", [-(2**31), 2**31 - 1]),
        ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
        ("UINT8", "uint_contents", [0, 255]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("UINT32", "uint_contents", [0, 2**32 - 1]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP32", "fp32_contents", [0.1, float("nan")]),
        ("FP64", "fp64_contents", [-0.0, float("inf")]),
        ("BYTES", "bytes_contents", [b"", b"\xff"]),
    ],
)
def test_typed_contents(ours, theirs, datatype, field, values, repeats):
    message = request("echo")
    contents = {field: values * repeats}
    message.inputs.add(name=datatype, datatype=datatype, shape=[repeats, 2], contents=contents)
    assert meaning(ours.infer(message)) == meaning(theirs.infer(message))


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(clients, algorithm):
    x = np.zeros((1, 100_000), np.float32)
    result = same(clients, "echo", inputs(FP32=x), compression_algorithm=algorithm)
    assert result.as_numpy("FP32").shape == x.shape


def test_chosen_outputs_and_classification(clients):
    x = inputs(X=np.array([3, -1, 7, 5], np.float32))
    wanted = [client.InferRequestedOutput("ABOVE", class_count=2)]
    result = same(clients, "signs", x, model_version="1", outputs=wanted)
    assert [each.split(b":")[1] for each in result.as_numpy("ABOVE")] == [b"1", b"2"]
    assert same(clients, "signs", x, outputs=[client.InferRequestedOutput("REST")])


def test_parameters(clients):
    given = {"flag": True, "count": -(2**63), "rate": 0.1, "text": "é"}
    options = {"request_id": "a", "priority": 2**64 - 1, "timeout": 10**7}
    for each in clients:
        result = each.infer("parameters", [], parameters=given, **options)
        assert json.loads(result.as_numpy("PARAMETERS")[0]) == {**given, "id": "a"}


@pytest.mark.parametrize("sequence", [7, -7])
def test_a_sequence_of_single_calls(clients, sequence):
    def run(each):
        x = inputs(X=np.array([[2]], np.int32))
        steps = [{"sequence_start": True}, {}, {"sequence_end": True}]
        return [each.infer("total", x, sequence_id=sequence, **step) for step in steps]

    ours, theirs = map(run, clients)
    assert [each.as_numpy("TOTAL").item() for each in ours] == [2, 4, 6]
    for one, other in zip(ours, theirs, strict=True):
        assert meaning(one.get_response()) == meaning(other.get_response())


CALLS = {
    "is_server_live": (),
    "is_server_ready": (),
    "is_model_ready": ("echo", "1"),
    "get_model_metadata": ("batch",),
    "get_model_config": ("total", "1"),
    "get_model_repository_index": (),
}


@pytest.mark.parametrize("method", CALLS)
async def test_metadata_calls_with_both_clients(clients, addresses, method):
    ours, theirs = (getattr(each, method)(*CALLS[method]) for each in clients)
    assert ours == theirs and ours
    async with aio_client.InferenceServerClient(addresses[0]) as twin:
        assert await getattr(twin, method)(*CALLS[method]) == theirs


@pytest.mark.parametrize("named", [("nothing", ""), ("echo", "9")])
def test_an_unknown_model_is_not_ready(clients, named):
    assert [each.is_model_ready(*named) for each in clients] == [False, False]


def test_server_metadata_and_statistics(clients):
    ours, theirs = (each.get_server_metadata() for each in clients)
    assert (ours.name, ours.version) == (theirs.name, theirs.version)
    assert "classification" in ours.extensions and "system_shared_memory" not in ours.extensions
    for name in ("", "echo"):
        ours, theirs = (each.get_inference_statistics(name).model_stats for each in clients)
        assert sorted(s.name for s in ours) == sorted(s.name for s in theirs) != []


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (floats("nothing", [1]), "NOT_FOUND"),
        (floats("puppet", [[1]]), "INVALID_ARGUMENT"),
        (request("puppet"), "INVALID_ARGUMENT"),
        (request("puppet", {"X": ("FP32", [2], b"1234")}), "INVALID_ARGUMENT"),
        (request("puppet", {"X": ("INT32", [1], b"1234")}), "INVALID_ARGUMENT"),
        (floats("puppet", [1], triton_mine=1), "INVALID_ARGUMENT"),
        (floats("puppet", [1], sequence_start=1), "INVALID_ARGUMENT"),
        (request("total", {"X": np.ones((1, 1), np.int32)}, sequence_id=404), "INVALID_ARGUMENT"),
        (request("counter"), "UNIMPLEMENTED"),
        (floats("puppet", [1], fail="oh"), "INTERNAL"),
        (floats("puppet", [1], status="INVALID_ARG"), "INVALID_ARGUMENT"),
        (floats("puppet", [1], status="UNSUPPORTED"), "UNIMPLEMENTED"),
        *[
            (floats("puppet", [1], status=status), status)
            for status in ("NOT_FOUND", "UNAVAILABLE", "ALREADY_EXISTS", "UNKNOWN", "CANCELLED")
        ],
    ],
)
def test_errors_have_the_same_status(ours, theirs, message, status):
    with fails(status):
        theirs.infer(message)
    with pytest.raises(grpc.RpcError) as caught:
        ours.infer(message)
    assert caught.value.code().name == status
    assert dict(caught.value.trailing_metadata())["code"] != "internal"


def by_request(items):
    found = {}
    for item in items:
        found.setdefault(item.infer_response.id, []).append(meaning(item.infer_response))
    return found


@pytest.mark.parametrize("empty_final", [False, True])
def test_decoupled_responses_on_one_stream(ours, theirs, empty_final):
    flag = {"triton_enable_empty_final_response": empty_final}
    messages = [request("counter", id=str(count), count=count, **flag) for count in (3, 0, 1)]
    for message in messages:
        message.model_version = "1"  # Triton's empty response has only a version that was named
    answers = ours.stream(*messages)
    assert by_request(answers) == by_request(theirs.stream(*messages))
    assert len(answers) == 4 + 3 * empty_final


def test_other_responses_keep_their_order_and_errors_do_not_end_the_stream(ours, theirs):
    messages = [
        floats("puppet", [1], id="slow", sleep_ms=100),
        floats("nothing", [2], id="unknown"),
        floats("signs", [[3]], id="misshapen"),
        floats("signs", [4], id="quick", triton_enable_empty_final_response=True),
    ]
    one, other = ours.stream(*messages), theirs.stream(*messages)
    for items in (one, other):
        assert [bool(item.error_message) for item in items] == [False, True, True, False]
    assert by_request(one[::3]) == by_request(other[::3])
    assert [item.infer_response.id for item in one] == [each.id for each in messages]
    assert [details(item).get("code") for item in one[1:3]] == ["not_found", "invalid_request"]


def test_a_decoupled_models_error_ends_only_its_request(ours, theirs):
    messages = request("counter", id="a", count=5, fail_at=1), request("counter", id="b", count=2)
    for port in (ours, theirs):
        items = port.stream(*messages)
        [failed] = [item for item in items if item.error_message]
        assert "as ordered" in failed.error_message and len(items) == 4
        assert details(failed)["triton_final_response"] and failed.infer_response.id == "a"


def test_sequences_on_a_stream_with_tritons_client(clients):
    def run(each):
        results = queue.SimpleQueue()
        each.start_stream(lambda result, error: results.put(error or result))
        for step in range(40):
            for sequence in (11, 12):
                x = inputs(X=np.array([[step * sequence]], np.int32))
                ends = {"sequence_start": step == 0, "sequence_end": step == 39}
                each.async_stream_infer("total", x, sequence_id=sequence, **ends)
        each.stop_stream()
        return [meaning(results.get_nowait().get_response()) for _ in range(80)]

    ours, theirs = map(run, clients)
    assert ours == theirs


async def test_the_aio_client(addresses):
    async def requests():
        for count in (2, 1):
            x = inputs(COUNT=np.array([count], np.int32))
            yield {"model_name": "counter_in", "inputs": x, "request_id": str(count)}

    async def run(address):
        async with aio_client.InferenceServerClient(address) as twin:
            one = await twin.infer("signs", inputs(X=np.array([1, -1], np.float32)))
            with pytest.raises(InferenceServerException, match="Request for unknown model"):
                await twin.infer("nothing", [])
            many = [result.get_response() async for result, _ in twin.stream_infer(requests())]
        many.sort(key=lambda response: (response.id, output(response, "N")))
        return list(map(meaning, [one.get_response(), *many]))

    ours, theirs = [await run(address) for address in addresses]
    assert ours == theirs and len(ours) == 4


def test_pings_are_never_too_many(grpc_gateway):
    options = client.KeepAliveOptions(10, 20_000, True, 0)
    with client.InferenceServerClient(grpc_gateway.address, keepalive_options=options) as pinging:
        x = inputs(X=np.ones(1, np.float32))
        assert pinging.infer("puppet", x, parameters={"sleep_ms": 1000})


def test_an_unknown_method_is_unimplemented(ours, theirs):
    for port in (ours, theirs):
        with fails("UNIMPLEMENTED"):
            port.send_bytes(pb.ServerLiveRequest().SerializeToString(), "Nothing")
