"""Valid v2 requests get the same answers from the gateway as from Triton's own HTTP port."""

import json

import numpy as np
import pytest
import tritonclient.http as client
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.client import assert_error, events
from tests.support.ports import Ports, entry

WITHOUT_DATA = {"name": "FILE", "datatype": "UINT8", "shape": [2]}
FILE = WITHOUT_DATA | {"data": [1, 2]}


@pytest.fixture
def ports(gateway, triton):
    return Ports(gateway, triton)


@pytest.fixture
def both(ports):
    return ports.served


@pytest.fixture
def clients(gateway, triton):
    pair = [client.InferenceServerClient(s.url.removeprefix("http://")) for s in (gateway, triton)]
    yield pair
    for each in pair:
        each.close()


def tensor(name, array, binary):
    given = client.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


@pytest.mark.parametrize(
    "path",
    ["/v2/models/batch", "/v2/models/echo/versions/1", "/v2/models/parameters"]
    + [f"/v2/models/{name}/config" for name in ("batch", "reshaped", "total", "counter")],
)
def test_metadata_and_config(both, path):
    ours, theirs = both("GET", path)
    assert ours.json() == theirs.json()


def test_server_index_and_statistics(both):
    ours, theirs = (reply.json() for reply in both("GET", "/v2"))
    assert (ours["name"], ours["version"]) == (theirs["name"], theirs["version"])
    assert "binary_tensor_data" in ours["extensions"]
    assert "system_shared_memory" not in ours["extensions"]
    ours, theirs = both("POST", "/v2/repository/index", json={"ready": True})
    assert ours.json() == theirs.json()

    def outline(value):  # probes move the numbers
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items() if key != "response_stats"}
        return list(map(outline, value[:1])) if isinstance(value, list) else type(value)

    for path in (
        "/v2/models/stats",
        "/v2/models/puppet/stats",
        "/v2/models/batch/versions/1/stats",
    ):
        ours, theirs = both("GET", path)
        assert outline(ours.json()) == outline(theirs.json())


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("seed", range(6))
def test_tritons_own_client_with_any_mix_of_json_and_binary(clients, seed, compression):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 40, 2))
    arrays = {
        "FP32": rng.random(shape).astype(np.float32),
        "FP64": rng.random(shape),
        "INT64": rng.integers(-(2**63), 2**63, shape),
        "UINT8": rng.integers(0, 256, shape).astype(np.uint8),
        "BOOL": rng.random(shape) < 0.5,
        "BYTES": np.array([[b"caf\xc3\xa9", b""]], object),
    }
    inputs = [tensor(name, array, rng.random() < 0.5) for name, array in arrays.items()]
    outputs = [client.InferRequestedOutput(name, bool(rng.random() < 0.5)) for name in arrays]
    ours, theirs = (
        each.infer(
            "echo",
            inputs,
            outputs=outputs if seed else None,
            request_id="mine" if seed % 2 else "",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
        for each in clients
    )
    assert ours.get_response().keys() == theirs.get_response().keys()
    for name in arrays:
        assert ours.get_output(name).keys() == theirs.get_output(name).keys()
        # Triton's JSON parser may miss a double by its last bit.
        if name == "FP64":
            np.testing.assert_array_equal(ours.as_numpy(name), arrays[name])
            np.testing.assert_allclose(ours.as_numpy(name), theirs.as_numpy(name), rtol=1e-14)
        else:
            np.testing.assert_array_equal(ours.as_numpy(name), theirs.as_numpy(name), strict=True)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    ("model", "name", "output", "shape"),
    [("batch", "VECTOR", "VECTOR", (2, 40_000)), ("puppet", "X", "Y", (5,))],
)
def test_classification(clients, model, name, output, shape, binary):
    inputs = [tensor(name, np.random.default_rng(0).random(shape).astype(np.float32), True)]
    wanted = [client.InferRequestedOutput(output, binary, class_count=3)]
    ours, theirs = (each.infer(model, inputs, outputs=wanted).as_numpy(output) for each in clients)
    assert ours.shape == (*shape[:-1], 3)
    np.testing.assert_array_equal(ours, theirs)


def test_sequences_and_the_clients_other_calls(clients):
    for each in clients:
        assert each.is_server_live() and each.is_server_ready() and each.is_model_ready("total")
        assert not each.is_model_ready("nothing")
        totals = [
            each.infer(
                "total",
                [tensor("X", np.array([[step]], np.int32), True)],
                sequence_id=2**63 + 5,
                sequence_start=step == 1,
                sequence_end=step == 3,
                priority=1,
                timeout=10**7,
            ).as_numpy("TOTAL")[0, 0]
            for step in (1, 2, 3)
        ]
        assert totals == [1, 3, 6]
        with pytest.raises(InferenceServerException, match="Request for unknown model: 'nothing'"):
            each.get_model_metadata("nothing")


@pytest.mark.parametrize("content", [b"\0raw", b""])
def test_a_raw_binary_request(both, content):
    headers = {"Inference-Header-Content-Length": "0"}
    ours, theirs = both("POST", "/v2/models/file/infer", content=content, headers=headers)
    assert ours.content == theirs.content


def field_names(*messages):
    """As in the .proto file, and as in protobuf's JSON."""
    return {n for m in messages for f in m.DESCRIPTOR.fields for n in (f.name, f.json_name)}


def test_every_field_of_the_protocol_the_config_and_the_metadata_is_accepted(ports):
    request, metadata = service_pb2.ModelInferRequest, service_pb2.ModelMetadataResponse
    config = model_config_pb2
    of_tensors = field_names(
        config.ModelInput, config.ModelOutput, metadata.TensorMetadata, request.InferInputTensor
    )
    of_bodies = field_names(request, service_pb2.ModelInferResponse, metadata, config.ModelConfig)
    for name in of_tensors | {"data", "binary_data", "classification"}:
        ports.same("file", {name: 1} | FILE, outputs=[{name: 1, "name": "FILE"}])
    for name in of_bodies - {"id", "parameters", "inputs", "outputs", "input", "output"}:
        ports.same_reply("file", json={name: 1, "inputs": [FILE]})


def test_a_request_may_be_copied_from_the_metadata_or_the_config(ports):
    metadata = ports.same_json("GET", "/v2/models/file")
    ports.same_reply("file", json=metadata | {"inputs": [metadata["inputs"][0] | FILE]})
    config = ports.same_json("GET", "/v2/models/file/config")
    ports.same_reply("file", json=config | {"inputs": [config["input"][0] | FILE]})
    ports.same("file", FILE, outputs=config["output"])


@pytest.mark.parametrize(
    "fields",
    [
        {"model_name": "other", "model_version": None, "id": "", "outputs": [], "parameters": {}},
        {"inputs": [FILE | {"parameters": {"content_type": "np", "headers": {"a": [None]}}}]},
        {"inputs": [FILE | {"parameters": None}], "outputs": [{"name": "FILE", "parameters": []}]},
        {"inputs": [entry("FILE", "UINT8", None, [0])]},
        {"outputs": [{"name": "FILE", "parameters": {"binary_data_size": 2, "content_type": {}}}]},
        {"outputs": [{"name": "FILE", "parameters": {"classification": 0}}]},
        {"outputs": [{"name": "FILE"}, {"name": "FILE", "parameters": {"binary_data": True}}]},
        {"parameters": {"shared_memory_offset": 0, "sequence_id": 0, "sequence_end": False}},
        {"trace": {"sampled": True}},
    ],
)
def test_what_other_clients_add_is_accepted(ports, fields):
    ports.same_reply("file", json={"inputs": [FILE]} | fields)


def test_the_json_may_end_as_a_c_string_does(ports):
    ports.same_reply("file", content=json.dumps({"inputs": [FILE]}).encode() + b"\0")


@pytest.mark.parametrize(
    ("body", "meant"),
    [
        ({"input": [FILE]}, "inputs"),
        ({"Inputs": [FILE]}, "inputs"),
        ({"inputs": [FILE], "output": [{"name": "FILE"}]}, "outputs"),
        ({"inputs": [FILE], "params": {}}, "parameters"),
        ({"inputs": [FILE | {"paramters": {}}]}, "parameters"),
        ({"inputs": [{"name": "FILE", "data_type": "UINT8"}]}, "datatype"),
        ({"inputs": [{"name": "FILE", "dims": [1]}]}, "shape"),
        (
            {"inputs": [WITHOUT_DATA | {"parameters": {"binary_size": 1}}]},
            "binary_data_size",
        ),
        ({"inputs": [FILE], "outputs": [{"nmae": "FILE"}]}, "name"),
        ({"outputs": [{"name": "FILE", "parameters": {"clasification": 1}}]}, "classification"),
        ({"outputs": [{"name": "FILE", "parameters": {"binaryData": True}}]}, "binary_data"),
    ],
)
def test_a_likely_typo_is_refused_with_the_nearest_name(gateway, body, meant):
    reply = gateway.http.post("/v2/models/file/infer", json=body)
    assert_error(reply, 400, "invalid_request", f'did you mean "{meant}"?')


@pytest.mark.parametrize("body", [b"", b"null", b'{"ready": true, "repository_name": ""}'])
def test_the_index_as_clients_ask_for_it(ports, body):
    ports.same_json("POST", "/v2/repository/any/index", content=body)


@pytest.mark.parametrize(
    "accepted", ["gzip;q=0.5, deflate", "deflate;q=0.1,gzip;q=0.9", "identity, gzip;q=0.5", "br"]
)
def test_the_coding_with_the_highest_weight_is_chosen(both, accepted):
    zeros = FILE | {"shape": [5000], "data": [0] * 5000}  # these are worth compressing
    options = {"json": {"inputs": [zeros]}, "headers": {"Accept-Encoding": accepted}}
    ours, theirs = both("POST", "/v2/models/file/infer", **options)
    assert ours.headers.get("content-encoding") == theirs.headers.get("content-encoding")


def test_a_sequence_id_that_is_too_long_is_the_callers_mistake(ports):
    ports.same("file", FILE, parameters={"sequence_id": "é" * 64})
    ours, theirs = ports.infer("file", FILE, parameters={"sequence_id": "é" * 64 + "a"})
    assert theirs.is_error
    assert_error(ours, 400, "invalid_request", "longer than 128 bytes")


@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("batch", {"TEXT": "a", "VECTOR": [0.5, 2], "GRID": [1, 2, 3, 4, 5, 6]}),
        ("batch", {"id": "7", "parameters": {"TEXT": ["a", "b"]}}),
        ("signs", {"X": [1, 2, 3]}),
        ("counter", {"tag": "a", "parameters": {"tag": "a"}}),
        ("counter", {"triton_enable_empty_final_response": True}),
        ("parameters", {"id": "7", "a": 1, "parameters": {"b": "x", "c": 0.5, "d": False}}),
        ("counter", {"tag": "one"}),
    ],
)
def test_generate(both, model, body):
    ours, theirs = both("POST", f"/v2/models/{model}/generate", json=body)
    if model == "parameters":  # the order of keys in the model's own JSON is not kept
        assert sorted(ours.json()["PARAMETERS"]) == sorted(theirs.json()["PARAMETERS"])
    else:
        assert ours.json() == theirs.json()


@pytest.mark.parametrize(
    ("model", "body", "count"),
    [
        ("counter", {"count": 3, "id": "7"}, 3),
        ("counter_in", {"COUNT": 2, "parameters": {"tag": "é"}}, 2),
        ("counter", {"count": 0}, 0),
        ("batch", {"TEXT": "a"}, 1),
    ],
)
def test_generate_stream(both, model, body, count):
    ours, theirs = both("POST", f"/v2/models/{model}/versions/1/generate_stream", json=body)
    assert ours.headers["content-type"] == theirs.headers["content-type"]
    assert list(events(ours.iter_lines())) == list(events(theirs.iter_lines()))
    assert len(list(events(ours.iter_lines()))) == count


@pytest.mark.parametrize(
    "path",
    [
        "/v2/repository/models/echo/load",
        "/v2/repository/models/echo/unload",
        "/v2/repository/any/models/echo/load",
        "/v2/systemsharedmemory/unregister",
        "/v2/systemsharedmemory/region/r/register",
        "/v2/cudasharedmemory/status",
        "/v2/trace/setting",
        "/v2/models/echo/trace/setting",
        "/v2/logging",
    ],
)
def test_routes_that_change_the_server_are_forbidden(gateway, path):
    assert_error(gateway.http.post(path), 403, "forbidden")


def test_shared_memory_parameters_are_forbidden(gateway):
    region = {"parameters": {"shared_memory_region": "r", "shared_memory_byte_size": 4}}
    x = {"name": "X", "datatype": "FP32", "shape": [1]}
    for body in (
        {"inputs": [x | region]},
        {"inputs": [x | {"data": [1]}], "outputs": [{"name": "Y"} | region]},
    ):
        assert_error(gateway.http.post("/v2/models/puppet/infer", json=body), 403, "forbidden")
