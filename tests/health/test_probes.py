"""Every kind of model is probed without set-up, and no probe hurts a caller."""

import numpy as np
import pytest

from tests.health import faults
from tests.health.faults import PHOTO, X, callers, failures, wait_for_more, wait_for_state
from tests.support import repository as models
from tests.support.client import assert_error, fp32_request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

WARM_UP = """model_warmup { name: "w" batch_size: 1 inputs {
  key: "X" value { data_type: TYPE_FP32 dims: [3] random_data: true } } }"""
BATCHING = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 100000 }"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {
        "plain": models.puppet(),
        "warm": models.puppet(WARM_UP),
        "batched": models.puppet(BATCHING),
        "stream": models.counter(),
        "sequence": models.total(slots=1),
        **faults.PHOTO_MODELS,
    }
    server = Triton(tmp_path_factory.mktemp("triton"), sources)
    server.control("warm").set("picky")
    server.control("batched").set("picky")
    server.control("decode").set("no_squares")
    with server:
        yield server


@pytest.fixture(scope="class")
def gateway(triton, tmp_path_factory):
    """It probes once, and then only when asked."""
    health = {"probe_interval_ms": 600_000}
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, health=health) as server:
        yield server


def deep(gateway, status=200, **query):
    response = gateway.http.get("/health/deep", params=query, headers={"X-Timeout-Ms": "30000"})
    assert response.status_code == status, response.text
    (replica,) = response.json()["replicas"].values()
    return replica["models"]


class TestWithoutSetUp:
    @pytest.mark.parametrize("model", ["plain", "warm", "stream", "sequence"])
    def test_a_model_passes_its_generated_probe(self, gateway, model):
        wait_for_state(gateway, model, "healthy")
        found = deep(gateway, model=model)[model]
        assert found["reason"] == "it passes its probe"
        assert found["latency_ms"] > 0 and found["last_error"] is None

    def test_probes_leave_no_sequence_open(self, gateway):
        deep(gateway, model="sequence")
        only_step = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
        response = gateway.infer("sequence", {"X": 4}, parameters=only_step, timeout_ms=20_000)
        assert response.json()["outputs"]["TOTAL"] == [4]

    def test_a_model_that_refuses_is_unverified_ready_and_not_asked_again(self, gateway, triton):
        def refusals():
            statistics = triton.request("GET", "/v2/models/decode/stats").json()["model_stats"]
            return statistics[0]["inference_stats"]["fail"]["count"]

        wait_for(lambda: refusals() == 5)  # zeros, ones and three files
        assert deep(gateway)["photo"]["state"] == "unverified"
        assert "cannot identify image" in deep(gateway)["photo"]["last_error"]
        assert gateway.status("ready") == 200
        assert refusals() == 5
        assert gateway.infer("photo", PHOTO).json()["outputs"] == {"WIDTH": [12.0]}

    def test_a_model_that_refuses_zeros_gets_ones_and_no_probe_is_counted(self, gateway):
        wait_for_state(gateway, "batched", "healthy")
        assert deep(gateway)["batched"]["last_error"] is None
        assert gateway.metric("requests_total", model="batched") == 0

    def test_calls_to_deep_share_a_probe(self, gateway, triton):
        before = len(triton.control("plain").lines())
        with callers(20, lambda: deep(gateway, model="plain")) as answers:
            wait_for_more(answers, 60)
        assert 1 <= len(triton.control("plain").lines()) - before <= len(answers) / 5

    def test_deep_uses_shared_memory_once_callers_do(self, gateway):
        assert deep(gateway, model="plain")["plain"]["transport"] == "grpc"
        large = fp32_request(np.ones(200_000))
        assert gateway.http.post("/v2/models/plain/infer", **large).status_code == 200
        assert deep(gateway, model="plain")["plain"]["transport"] == "shm"

    def test_deep_names_the_nearest_model(self, gateway):
        assert_error(gateway.http.get("/health/deep?model=plian"), 404, "not_found", "plain")


def test_a_refused_probe_shares_no_batch_with_callers(triton, tmp_path):
    control = triton.control("batched")
    # A supplied probe is sent again and again, however busy the model is.
    settings = {"batched": {"probe": {"inputs": {"X": [0]}}}}
    health = {"probe_interval_ms": 200, "required_models": ["plain"]}
    before = control.lines().count("probe")
    gateway = Gateway(tmp_path, triton, models=settings, health=health, workers=2).launch()
    try:
        gateway.wait_until(lambda: gateway.status("live") == 200)
        with callers(4, lambda: gateway.infer("batched", X)) as responses:
            wait_for_state(gateway, "batched", "failed")
        assert control.lines().count("probe") >= before + 3
        statuses = {response.status_code for response in responses}
        assert 200 in statuses and statuses <= {200, 503}, failures(responses)
    finally:
        gateway.__exit__()


def test_supplied_probes_catch_nonsense_and_off_sends_none(triton, tmp_path):
    (tmp_path / "cat.jpg").write_bytes(faults.jpeg(width=20))
    picture = {"IMAGE": {"file": str(tmp_path / "cat.jpg")}}
    close_enough = {"inputs": {"X": [1, 2]}, "outputs": {"Y": [1.001, 2]}, "tolerance": 0.01}
    settings = {
        "plain": {"probe": close_enough},
        "photo": {"probe": {"inputs": picture, "outputs": {"WIDTH": [20]}}},
        "warm": {"probe": {"inputs": {"X": [1]}}},
        "batched": {"probe": "off"},
        "decode": {"probe": {"inputs": PHOTO}},
    }
    unprobed = triton.control("batched").lines()
    with Gateway(tmp_path, triton, models=settings, health=faults.QUICK) as gateway:
        states = {name: found["state"] for name, found in deep(gateway).items()}
        assert states["plain"] == states["photo"] == states["decode"] == "healthy"
        assert states["batched"] == "unverified"

        triton.control("plain").set("nonsense")
        wait_for(lambda: gateway.infer("plain", X).status_code == 503)
        assert_error(gateway.infer("plain", X), 503, "unavailable", "failed", 'output "Y"')
        assert deep(gateway, 503)["plain"]["state"] == "failed"
        assert (gateway.status("ready"), gateway.status("triton")) == (503, 200)
        triton.control("plain").clear("nonsense")
        wait_for(lambda: gateway.status("ready") == 200)
    assert triton.control("batched").lines() == unprobed
