"""A backend that joins rows, counts and fails as ONNX Runtime's does. See models/joining.c."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.health import faults
from tests.support.client import assert_error
from tests.support.repository import tensor
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="it needs cc")]

CONFIG = 'backend: "onnxruntime" instance_group { kind: KIND_CPU }\n'
CONFIG += tensor("input", "X", "FP32", [1]) + tensor("output", "Y", "FP32", [1])
MODELS = {"joined": "max_batch_size: 4 dynamic_batching {}", "single": "max_batch_size: 4"}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    server = Triton(tmp_path_factory.mktemp("triton"), {}, "--disable-auto-complete-config")
    source = Path(__file__).parents[1] / "support/models/joining.c"
    for name, more in MODELS.items():
        (folder := server.repository / name / "1").mkdir(parents=True)
        (folder.parent / "config.pbtxt").write_text(CONFIG + more)
        library = folder / "libtriton_onnxruntime.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    with server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, health=faults.QUICK) as server:
        yield server


def direct(triton, model, value):
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [value]}]}
    return triton.request("POST", f"/v2/models/{model}/infer", json=body)


def test_it_is_merged_by_itself_but_never_split(gateway):
    assert gateway.http.get("/models/joined").json()["merged"]
    assert_error(gateway.infer("joined", {"X": [1] * 20}), 400, "invalid_request", "X-Split-Batch")


@pytest.mark.parametrize("model", MODELS)
def test_a_callers_bad_input_is_a_400_that_names_the_node(gateway, model):
    phrases = "idx=-7", "'/embeddings/word_embeddings/Gather'", "in <path>"
    assert_error(gateway.infer(model, {"X": -7}), 400, "invalid_request", *phrases)


def test_only_once_it_is_known_to_be_that_callers(gateway):
    with (
        faults.callers(2, lambda: gateway.infer("joined", {"X": -41})) as bad,
        faults.callers(6, lambda: gateway.infer("joined", {"X": 1})) as good,
    ):
        faults.wait_for_more(good, 200)
        faults.wait_for_more(bad, 10)
    assert not [each.text for each in good if each.status_code == 400 or "-41" in each.text]
    assert {each.status_code for each in bad} == {400}


def test_rows_that_the_gateway_adds_never_change_an_answer(gateway):
    """It repeats a suspect's rows, and this model's rows share out a sum of 1."""
    with faults.callers(4, lambda: gateway.infer("joined", {"X": -41})) as bad:
        faults.wait_for_more(bad, 20)

    def after_a_mistake():
        assert gateway.infer("joined", {"X": -5}).status_code == 400
        return gateway.infer("joined", {"X": 3}).json()["outputs"]["Y"]

    assert [after_a_mistake() for _ in range(5)] == [[1.0]] * 5


@pytest.mark.parametrize("model", MODELS)
def test_failed_batches_do_not_look_like_a_hang(gateway, triton, model):
    """A probe waits behind them for twice the threshold."""
    count = 25 * (4 if model == "joined" else 1)
    before = triton.request("GET", f"/v2/models/{model}/stats").json()["model_stats"][0]
    with ThreadPoolExecutor(count) as pool:
        answers = list(pool.map(lambda _: direct(triton, model, -1250), range(count)))
    after = triton.request("GET", f"/v2/models/{model}/stats").json()["model_stats"][0]
    assert {each.status_code for each in answers} == {500}
    assert after["execution_count"] - before["execution_count"] < 15
    wait_for(lambda: gateway.http.get("/health/deep").is_success)
    assert set(faults.logged_states(gateway, model)) == {"healthy"}
