"""Rows are split, merged or answered from a cache only where that cannot change an answer."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.doctor.test_doctor import examine
from tests.health.lifelike import WITH_CACHE
from tests.support import grpc_calls
from tests.support.client import assert_error
from tests.support.grpc_calls import GrpcGateway, Port
from tests.support.repository import ModelSource, both, ensemble, parameters, tensor
from tests.support.servers import FEW_THREADS, Triton

pytestmark = pytest.mark.slow

XY = "max_batch_size: 8\n" + tensor("input", "X", "FP32", [4]) + tensor("output", "Y", "FP32", [4])
RAGGED = """max_batch_size: 8 dynamic_batching {}
    input { name: "X" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
    output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
    batch_input { kind: BATCH_ELEMENT_COUNT target_name: "N" data_type: TYPE_FP32
                  source_input: "X" }
"""
SEEN = tensor("input", "X", "FP32", [1]) + tensor("output", "PARAMETERS", "BYTES", [1])
CACHED = "response_cache { enable: true }\n"
SOURCES = {
    **{
        name: ModelSource("across_rows", XY + parameters(does=name))
        for name in ("softmax", "quantise", "noise", "split", "merged", "kept_whole")
    },
    "integers": ModelSource("echo", "max_batch_size: 8\n" + both("INT32", "INT32", [1])),
    "ragged": ModelSource("across_rows", RAGGED),
    "around_ragged": ensemble(XY, ("ragged", {"X": "X"}, {"Y": "Y"})),
    "cached": ModelSource("echo", SEEN + CACHED),
    "deaf": ModelSource("echo", SEEN + CACHED),
    "around_cached": ensemble(SEEN, ("cached", {"X": "X"}, {"PARAMETERS": "PARAMETERS"})),
}
MODELS = {
    "split": {"split": True},
    "merged": {"merge": True},
    "kept_whole": {"merge": True, "split": False},
    "ragged": {"merge": True},
    "around_ragged": {"merge": True},
    "deaf": {"forward_headers": False},
}
ROWS = np.arange(80, dtype=np.float32).reshape(20, 4)
WORD = {"X-Split-Batch": "true"}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES, FEW_THREADS, *WITH_CACHE) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with GrpcGateway(folder, triton, models=MODELS, forward_headers=["x-user"]) as server:
        yield server


def by_route(gateway, model, headers=None):
    v2 = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [20, 4], "data": ROWS.tolist()}]}
    return [
        gateway.infer(model, {"X": ROWS.tolist()}, headers),
        gateway.http.post(f"/v2/models/{model}/infer", json=v2, headers=headers),
    ]


@pytest.mark.parametrize("model", ["softmax", "ragged", "around_ragged"])
@pytest.mark.parametrize("headers", [None, {"X-Split-Batch": "False"}])
def test_with_no_word_a_large_batch_is_refused_with_both_cures(gateway, model, headers):
    phrases = "batch-size must be <= 8", "X-Split-Batch: true", f"models.{model}.split: true"
    for response in by_route(gateway, model, headers):
        assert_error(response, 400, "invalid_request", *phrases)
    with Port(gateway) as port, grpc_calls.fails("INVALID_ARGUMENT", "invalid_request", *phrases):
        port.infer(grpc_calls.floats(model, ROWS))
    assert gateway.http.get(f"/models/{model}").json()["split"] is False


@pytest.mark.parametrize(
    ("model", "headers"), [("split", {}), ("merged", {}), ("around_ragged", WORD)]
)
def test_on_the_owners_or_the_callers_word_it_runs_in_pieces(gateway, model, headers):
    plain, v2 = by_route(gateway, model, headers)
    assert plain.json()["outputs"]["Y"] == ROWS.tolist()
    assert v2.json()["outputs"][0]["data"] == ROWS.ravel().tolist()
    metadata = [(name.lower(), value) for name, value in headers.items()]
    with Port(gateway) as port:
        response = port.infer(grpc_calls.floats(model, ROWS), metadata=metadata)
    assert grpc_calls.output(response, "Y") == ROWS.tolist()
    assert gateway.http.get(f"/models/{model}").json()["split"] is (not headers)


def test_split_false_overrides_merge_and_the_header(gateway):
    for response in by_route(gateway, "kept_whole", WORD):
        assert_error(response, 400, "invalid_request", "models.kept_whole.split is false")


@pytest.mark.parametrize("word", ["yes", "", "true, false"])
def test_a_header_that_is_no_clear_word_is_refused(gateway, word):
    response = gateway.infer("softmax", {"X": ROWS.tolist()}, {"X-Split-Batch": word})
    assert_error(response, 400, "invalid_request", "X-Split-Batch must be true or false")


@pytest.mark.parametrize("model", ["ragged", "around_ragged"])
def test_a_model_with_a_batch_input_is_never_merged(gateway, model):
    described = gateway.http.get(f"/models/{model}").json()
    assert not described["merged"] and "batch_input" in described["why_not_merged"]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda _: gateway.infer(model, {"X": [1] * 4}), range(64)))
    assert {response.status_code for response in responses} == {200}
    assert gateway.metric("merged_call_requests_count", model=model) == 0


@pytest.mark.parametrize("model", ["cached", "around_cached"])
def test_no_caller_gets_an_answer_that_was_made_for_anothers_header(gateway, model):
    response = gateway.infer(model, {"X": 7}, {"X-User": "ada"})
    assert_error(response, 400, "invalid_request", "x-user", "cache", "forward_headers: false")
    assert "ada" not in gateway.infer(model, {"X": 7}).raise_for_status().text


def test_a_cached_model_that_reads_no_header_gets_none(gateway):
    response = gateway.infer("deaf", {"X": 7}, {"X-User": "ada"})
    assert "x-user" not in json.loads(response.json()["outputs"]["PARAMETERS"][0])


def test_doctor_reports_rows_that_affect_each_other(triton, tmp_path):
    words = {"softmax": {"split": True}, "quantise": {"merge": True}, "noise": {"merge": True}}
    words |= {"merged": {"merge": True}, "integers": {"merge": True}}
    code, rows = examine(tmp_path, triton, models=words)
    assert code == 1
    assert rows["rows softmax"].startswith("failed it is split, but its rows affect each other")
    assert rows["rows quantise"].startswith("failed it is merged, but its rows affect each other")
    assert rows["rows noise"].startswith("passed") and rows["rows merged"].startswith("passed")
    assert rows["rows integers"].startswith("note its rows were not compared: every row")
    assert "merge: true" not in rows["merge ragged"] + rows["merge around_ragged"]
