"""ONNX models on the bundled Triton, as they would be in a repository for NVIDIA's image."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.support.client import assert_error
from tests.support.onnx_models import convolution, graph, write_onnx
from tests.support.repository import ensemble, parameters, tensor
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

ONE = 'platform: "onnxruntime_onnx" instance_group { count: 1 }\n'
# It runs only full batches, or after a wait that no test would sit out by chance.
FULL = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 30000000 }\n"
ROW = "reshape { shape: [] }"
SHARES = graph("(float[n] x) => (float[n] y) { all = ReduceSum (x) y = Div (x, all) }")
LOOKUP = graph("(int64[n] at) => (float[n] y) { y = Gather (t, at) }", t=np.float32([5, 6, 7]))
WORDS = "(string[n, 1] text) => (string[n, 1] same, string[n, 1] twice) {"
WORDS = graph(WORDS + " same = Identity (text) twice = StringConcat (text, text) }")
SCALE = "(float[n, 2] x, float k) => (float[n, 2] y) { y = Mul (x, k) }"
X_TO_Y = tensor("input", "x", "FP32", [1], ROW) + tensor("output", "y", "FP32", [1], ROW)
STEPS = ("lookup", {"at": "at"}, {"y": "found"}), ("double", {"x": "found"}, {"y": "y"})
CHAIN = (
    "max_batch_size: 3 " + tensor("input", "at", "INT64", [1]) + tensor("output", "y", "FP32", [1])
)


def times(factor):
    return graph("(float[n] x) => (float[n] y) { y = Mul (x, k) }", k=np.float32(factor))


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    server = Triton(
        tmp_path_factory.mktemp("triton"), {"chain": ensemble(CHAIN, *STEPS)}, FEW_THREADS
    )
    models = server.repository
    write_onnx(models, "pictures", convolution())
    write_onnx(models, "unbatched", SHARES, ONE)
    write_onnx(models, "joined", SHARES, ONE + FULL + X_TO_Y)
    write_onnx(models, "held_lookup", LOOKUP, ONE + FULL)
    write_onnx(models, "lookup", LOOKUP, ONE + "max_batch_size: 3")
    write_onnx(models, "words", WORDS, ONE + "max_batch_size: 2")
    write_onnx(
        models, "scale", graph(SCALE), ONE + 'default_model_filename: "s"', file="s/model.onnx"
    )
    tuned = parameters(intra_op_thread_count=1) + "optimization { graph { level: 2 } }"
    write_onnx(
        models,
        "double",
        times(3),
        ONE + X_TO_Y + tuned + "max_batch_size: 3 version_policy { all {} }",
    )
    write_onnx(models, "double", times(2), version=2)
    shape = graph("(float[] x) => (int64[n] y) { y = Shape (x) }")
    write_onnx(models, "no_rank", shape, ONE + tensor("input", "x", "FP32", [-1]))
    repeated = graph("(float[n] x) => (float[m] y) { y = Concat <axis = 0> (x, x) }")
    write_onnx(models, "more_rows", repeated, ONE + "max_batch_size: 3")
    with server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    models = {name: {"probe": "off"} for name in ("joined", "held_lookup", "more_rows")}
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, models=models) as server:
        yield server


def outputs(gateway, model, inputs, **more):
    return gateway.infer(model, inputs, **more).raise_for_status().json()["outputs"]


def together(triton, model, name, datatype, values):
    def call(value):
        body = {"inputs": [{"name": name, "datatype": datatype, "shape": [1, 1], "data": [value]}]}
        return triton.request("POST", f"/v2/models/{model}/infer", json=body).json()

    with ThreadPoolExecutor(len(values)) as pool:
        return list(pool.map(call, values))


@pytest.mark.parametrize("size", [(7, 7), (40, 23)])
def test_a_file_alone_answers_as_onnxruntime_does(gateway, size):
    pixels = np.random.default_rng(0).random((2, 3, *size), np.float32)
    [expected] = onnxruntime.InferenceSession(convolution().SerializeToString()).run(
        None, {"pixels": pixels}
    )
    found = outputs(gateway, "pictures", {"pixels": pixels.tolist()})["features"]
    assert np.array_equal(np.float32(found), expected)


def test_a_free_first_axis_is_not_taken_for_a_batch(gateway):
    described = gateway.http.get("/models/unbatched").json()
    assert (described["max_batch_size"], described["merged"]) == (0, False)
    assert outputs(gateway, "unbatched", {"x": [1] * 8}) == {"y": [0.125] * 8}


def test_the_rows_of_a_batch_are_joined_into_one_run(triton, gateway):
    replies = together(triton, "joined", "x", "FP32", [1, 3, 4])
    assert [each["outputs"][0]["data"] for each in replies] == [[0.125], [0.375], [0.5]]
    assert replies[0]["outputs"][0]["shape"] == [1, 1]
    assert gateway.http.get("/models/joined").json()["merged"]


def test_a_bad_row_fails_only_its_own_request(triton, gateway):
    first, bad, last = together(triton, "held_lookup", "at", "INT64", [0, 41, 2])
    assert (first["outputs"][0]["data"], last["outputs"][0]["data"]) == ([5], [7])
    assert "onnx runtime error 2:" in bad["error"]
    assert_error(gateway.infer("lookup", {"at": 41}), 400, "invalid_request", "idx=41")


def test_rows_that_do_not_match_the_batch_are_never_cut_silently(gateway):
    assert_error(gateway.infer("more_rows", {"x": [1, 2, 3]}), 502, "model_error", "no batch axis")


def test_strings_arrive_exactly_or_are_refused(gateway):
    found = outputs(gateway, "words", {"text": ["é\0", ""]})
    assert found == {"same": [["é\0"], [""]], "twice": [["é\0é\0"], [""]]}
    assert outputs(gateway, "words", {"text": "a"}, outputs=["twice"]) == {"twice": ["aa"]}
    reply = gateway.infer("words", {"text": {"b64": "/w=="}})
    assert_error(reply, 400, "invalid_request", '"text" is not UTF-8')


def test_a_scalar_is_a_list_of_one(gateway):
    assert outputs(gateway, "scale", {"x": [[1, 2]], "k": 3}) == {"y": [[3, 6]]}
    assert outputs(gateway, "no_rank", {"x": [5]}) == {"y": [1]}  # which is no scalar


def test_versions_and_ensembles(gateway):
    assert outputs(gateway, "double", {"x": 1}, version="1") == {"y": [3]}
    assert outputs(gateway, "chain", {"at": [0, 2]}) == {"y": [[10], [14]]}


def test_a_probe_finds_a_shape_that_a_convolution_takes(gateway):
    def described():
        return gateway.http.get("/models/pictures").json()

    wait_for(lambda: described()["health"] == "healthy")
    assert gateway.http.post("/infer", json=described()["example"]).status_code == 200
