import base64
import gzip
import io
import json
import zlib

import numpy as np
import pytest

from tests.support.client import assert_error


def outputs(response):
    assert response.status_code == 200, response.text
    return response.json()["outputs"]


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def test_the_reply_names_itself(gateway):
    reply = gateway.infer("batch", {"VECTOR": [0.1]}, headers={"X-Request-Id": "mine-1"})
    assert reply.text == (
        '{"id":"mine-1","model":"batch","version":"1","outputs":{"VECTOR":[0.1]}}'
    )
    assert reply.headers["x-request-id"] == "mine-1"
    stages = [part.split(";")[0] for part in reply.headers["server-timing"].split(", ")]
    assert stages == ["decode", "queue", "triton", "encode"]


def test_an_odd_request_id_is_replaced(gateway):
    reply = gateway.infer("batch", {"VECTOR": [1]}, headers={"X-Request-Id": 'a "b"'}, id="kept")
    assert reply.headers["x-request-id"].isalnum()
    assert reply.json()["id"] == "kept"


@pytest.mark.parametrize(
    ("name", "sent", "returned"),
    [
        ("TEXT", "a", ["a"]),
        ("TEXT", ["a"], [["a"]]),
        ("TEXT", ["a", "b"], [["a"], ["b"]]),
        ("TEXT", [["a"], ["b"]], [["a"], ["b"]]),
        ("TEXT", {"b64": "/w=="}, [{"b64": "/w=="}]),
        ("TEXT", {"b64": "w6k="}, ["é"]),
        ("VECTOR", [1, 2], [1, 2]),
        ("VECTOR", [[1, 2]], [[1, 2]]),
        ("VECTOR", [], []),
        ("VECTOR", [[], []], [[], []]),
        ("GRID", [[1, 2, 3], [4, 5, 6]], [[1, 2, 3], [4, 5, 6]]),
        ("GRID", [[[1, 2, 3], [4, 5, 6.0]]], [[[1, 2, 3], [4, 5, 6]]]),
    ],
)
def test_the_batch_axis_comes_back_as_it_was_sent(gateway, name, sent, returned):
    assert outputs(gateway.infer("batch", {name: sent})) == {name: returned}


def test_reshape_is_tritons_business(gateway):
    big = 2**63 - 1
    assert outputs(gateway.infer("reshaped", {"X": [big, -big]})) == {"X": [[big], [-big]]}


def test_a_model_without_inputs_gets_parameters_of_every_type(gateway):
    parameters = {"s": "é", "i": -3, "f": 0.25, "b": True}
    reply = gateway.infer("parameters", parameters=parameters, headers={"X-Request-Id": "r1"})
    assert json.loads(outputs(reply)["PARAMETERS"][0]) == {**parameters, "id": "r1"}


def test_outputs_can_be_chosen(gateway):
    assert outputs(gateway.infer("signs", {"X": [1, -1]}, outputs=["REST"])) == {"REST": [-1]}


def test_values_that_are_not_finite(gateway):
    values = [float("nan"), "NaN", float("inf"), "-Infinity", 1]
    reply = gateway.infer("batch", {"VECTOR": values})
    assert '["NaN","NaN","Infinity","-Infinity",1.0]' in reply.text


BODY = b'{"model": "batch",\r\n "inputs": {"TEXT": "x"}}\r\n'


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (BODY, {"Content-Type": "application/x-www-form-urlencoded"}),
        (BODY, {"Content-Type": "text/plain;charset=UTF-8"}),
        (b"\xef\xbb\xbf" + BODY, {}),
        (gzip.compress(BODY), {"Content-Encoding": "GZIP"}),
        (zlib.compress(BODY), {"Content-Encoding": "deflate"}),
    ],
    ids=["form", "text", "bom", "gzip", "deflate"],
)
def test_json_as_clients_really_send_it(gateway, content, headers):
    assert outputs(gateway.http.post("/infer", content=content, headers=headers)) == {"TEXT": ["x"]}


def test_the_query_can_name_model_and_version(gateway):
    reply = gateway.http.post("/infer?model=batch&version=1", json={"inputs": {"TEXT": "x"}})
    assert outputs(reply) == {"TEXT": ["x"]}


def test_a_file_fills_uint8_byte_by_byte_however_it_comes(gateway):
    data = bytes(range(256)) + b"\r\n--"
    for reply in (
        gateway.http.post("/infer?model=file", files={"FILE": data}),
        gateway.http.post("/infer", files={"FILE": data}, data={"model": "file"}),
        gateway.http.post("/infer?model=file", content=data, headers={"Content-Type": "image/png"}),
        gateway.infer("file", {"FILE": {"b64": base64.b64encode(data).decode()}}),
    ):
        assert bytes(outputs(reply)["FILE"]) == data


def test_a_form_mixes_files_npy_and_text(gateway):
    grid = np.asfortranarray(np.arange(6, dtype=">i8").reshape(2, 3))
    reply = gateway.http.post(
        "/infer?model=batch", files={"TEXT": b"\xff", "GRID": npy(grid)}, data={"VECTOR": "[0.5]"}
    )
    assert outputs(reply) == {"TEXT": [{"b64": "/w=="}], "GRID": grid.tolist(), "VECTOR": [0.5]}


@pytest.mark.parametrize(
    ("name", "file", "phrase"),
    [
        ("UINT8", npy(np.array([[1, 300]])), 'input "UINT8"[0][1]: 300 does not fit UINT8'),
        ("INT64", npy(np.array([[2**63]], np.uint64)), "does not fit INT64"),
        ("INT64", npy(np.array([[2.0**63]])), "does not fit INT64"),
        ("INT32", npy(np.array([[1.5]])), "1.5 does not fit INT32"),
        ("INT32", npy(np.array([[True]])), "holds bool"),
        ("FP16", npy(np.array([[1e6]])), "does not fit FP16"),
        ("BYTES", npy(np.array([[{}]], object), allow_pickle=True), "pickled"),
        ("FP32", npy(np.zeros((2, 2)))[:-1], "does not match"),
        ("FP32", npy(np.zeros((2, 2)))[:20], "header is broken"),
        ("FP32", npy(np.zeros((10**8, 0))), "very large lengths"),
        ("FP32", b"a picture", "send it as a .npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_are_exact_or_refused(gateway, name, file, phrase):
    reply = gateway.http.post("/infer?model=echo", files={name: file})
    assert_error(reply, 400, "invalid_request", phrase)


def test_every_models_example_works(gateway):
    listed = gateway.http.get("/models").json()["models"]
    assert {model["health"] for model in listed} == {"healthy"}
    for model in listed:
        example = gateway.http.get(f"/models/{model['name']}").json()["example"]
        assert gateway.http.post("/infer", json=example).status_code == 200, model["name"]


def test_the_docs_page_has_a_schema_and_examples(gateway):
    assert "swagger" in gateway.http.get("/docs").text
    document = gateway.http.get("/openapi.json").json()
    body = document["paths"]["/infer"]["post"]["requestBody"]["content"]["application/json"]
    schema = document["components"]["schemas"][body["schema"]["$ref"].rsplit("/")[-1]]
    assert body["examples"]
    for example in body["examples"].values():
        assert example["value"].keys() <= schema["properties"].keys()
