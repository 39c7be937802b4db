"""Valid v2 requests get the same answers from the gateway as from Triton's own HTTP port."""

import httpx
import numpy as np
import pytest
import tritonclient.http as client
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.client import assert_error, events


@pytest.fixture
def both(gateway, triton):
    def ask(method, path, **options):
        replies = [
            httpx.request(method, s.url + path, verify=False, **options) for s in (gateway, triton)
        ]
        assert [reply.status_code for reply in replies] == [200, 200], [r.text for r in replies]
        return replies

    return ask


@pytest.fixture
def clients(gateway, triton):
    pair = [client.InferenceServerClient(s.url.removeprefix("http://")) for s in (gateway, triton)]
    yield pair
    for each in pair:
        each.close()


def tensor(name, array, binary):
    entry = client.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return entry.set_data_from_numpy(array, binary)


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


def test_a_raw_binary_request(both):
    headers = {"Inference-Header-Content-Length": "0"}
    ours, theirs = both("POST", "/v2/models/file/infer", content=b"\0raw", headers=headers)
    assert ours.content == theirs.content


@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("batch", {"TEXT": "a", "VECTOR": [0.5, 2], "GRID": [1, 2, 3, 4, 5, 6]}),
        ("batch", {"id": "7", "parameters": {"TEXT": ["a", "b"]}}),
        ("signs", {"X": [1, 2, 3]}),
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
    entry = {"name": "X", "datatype": "FP32", "shape": [1]}
    for body in (
        {"inputs": [entry | region]},
        {"inputs": [entry | {"data": [1]}], "outputs": [{"name": "Y"} | region]},
    ):
        assert_error(gateway.http.post("/v2/models/puppet/infer", json=body), 403, "forbidden")
