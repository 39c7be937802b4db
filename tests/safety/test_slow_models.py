"""With default settings, a slow inference costs no readiness twice, and no other model anything.

These take the real thresholds, so the cases run side by side.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health import faults
from tests.support import repository as models
from tests.support.repository import Control, ModelSource, both, ensemble, tensor
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

TEXT = both("TEXT", "BYTES", [1])
BATCHING = ModelSource("quoting", TEXT + "max_batch_size: 8 dynamic_batching {}")


def test_the_threshold_is_learned_from_the_first_slow_call(tmp_path):
    sources = dict.fromkeys(("ours", "crowded", "direct"), BATCHING)
    body = {
        "inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": ["sleep 15"]}]
    }

    def call(model):
        probes = gateway.metric("probe_duration_seconds_count", model=model)
        wait_for(lambda: gateway.metric("probe_duration_seconds_count", model=model) > probes + 1)
        if model == "direct":
            return triton.request("POST", "/v2/models/direct/infer", json=body).status_code
        with faults.callers(8 * (model == "crowded"), lambda: gateway.infer(model, {"TEXT": "hi"})):
            return gateway.infer(model, {"TEXT": "sleep 13"}).status_code

    with (
        Triton(tmp_path / "triton", sources, FEW_THREADS) as triton,
        Gateway(tmp_path, triton) as gateway,
        ThreadPoolExecutor(len(sources)) as pool,
    ):
        for _ in range(2):
            assert set(pool.map(call, sources)) == {200}
            wait_for(lambda: gateway.status("ready") == 200)
        for model in sources:
            assert faults.logged_states(gateway, model).count("hung") == 1, model


def test_someone_elses_triton_keeps_its_sequences_through_a_slow_call(tmp_path):
    sources = {"slow": BATCHING, "total": models.total()}
    with (
        Triton(tmp_path / "triton", sources, FEW_THREADS) as triton,
        Gateway(tmp_path, triton, health=faults.QUICK) as gateway,
    ):
        start = {"sequence_id": 1, "sequence_start": True}
        assert gateway.infer("total", {"X": 1}, parameters=start).status_code == 200
        with faults.callers(1, lambda: gateway.status("triton")) as statuses:
            assert gateway.infer("slow", {"TEXT": "sleep 6"}, timeout_ms=200).status_code == 504
            faults.wait_for_state(gateway, "slow", "hung")
            faults.wait_for_state(gateway, "slow", "healthy")
        assert set(statuses) == {200}


def test_only_the_slow_model_is_touched_and_it_gets_more_time_next(tmp_path):
    sources = {"slow": BATCHING, "stuck": ModelSource("quoting", TEXT), "total": models.total()}

    def step(**flags):
        return gateway.infer("total", {"X": 1}, parameters={"sequence_id": 1, **flags})

    def heals(model):
        lines = [line for line in gateway.log_lines() if line.get("why") == "heal"]
        return [line for line in lines if (line["event"], line["model"]) == ("load", model)]

    with (
        ThreadPoolExecutor(2) as pool,
        faults.supervised(tmp_path, sources, FEW_THREADS) as gateway,
    ):
        assert step(sequence_start=True).status_code == 200
        with faults.callers(1, step, pause=1) as steps:
            # These two hang `stuck` for good, take all its permits, and would wait for an hour.
            for _ in range(2):
                body = {"model": "stuck", "inputs": {"TEXT": "sleep 9999"}, "timeout_ms": 3_600_000}
                pool.submit(gateway.http.post, "/infer", json=body, timeout=85)

            assert gateway.infer("slow", {"TEXT": "sleep 40"}, timeout_ms=500).status_code == 504
            wait_for(lambda: heals("slow") and gateway.infer("slow", {"TEXT": "hi"}).is_success)
            assert gateway.infer("slow", {"TEXT": "sleep 40"}).status_code == 200

            wait_for(lambda: heals("stuck"))
            wait_for(lambda: gateway.infer("stuck", {"TEXT": "hi"}, timeout_ms=1000).is_success)
        assert [each.json()["outputs"]["TOTAL"] for each in steps] == [
            [total] for total in range(2, len(steps) + 2)
        ]
        assert faults.logged_states(gateway, "slow").count("hung") == 1
        assert len(Control(gateway.repository, "slow").lines("starts")) == 2
        assert not faults.messages(gateway, "restarting Triton")


def test_a_slow_ensemble_costs_its_working_steps_nothing(tmp_path):
    config = tensor("input", "A", "BYTES", [1]) + tensor("input", "B", "BYTES", [1])
    config += tensor("output", "X", "BYTES", [1]) + tensor("output", "Y", "BYTES", [1])
    steps = ("quick", {"TEXT": "A"}, {"TEXT": "X"}), ("slow", {"TEXT": "B"}, {"TEXT": "Y"})
    sources = dict.fromkeys(("quick", "slow"), ModelSource("quoting", TEXT))
    sources["both"] = ensemble(config, *steps)
    with (
        faults.supervised(tmp_path, sources, FEW_THREADS, health=faults.QUICK) as gateway,
        faults.callers(1, lambda: gateway.infer("quick", {"TEXT": "hi"})) as responses,
    ):
        gateway.infer("both", {"A": "hi", "B": "sleep 9999"}, timeout_ms=500)
        wait_for(lambda: len(Control(gateway.repository, "slow").lines("starts")) == 2)
        wait_for(lambda: gateway.infer("both", {"A": "hi", "B": "hi"}).is_success)
        assert len(Control(gateway.repository, "quick").lines("starts")) == 1
    assert not faults.failures(responses)


def test_a_hung_stream_is_healed_though_it_has_no_probe(tmp_path):
    settings = {"models": {"engine": {"retry": False}}, "health": {"hung_after_ms": 2500}}
    with faults.supervised(tmp_path, {"engine": faults.ENGINE}, FEW_THREADS, **settings) as gateway:
        Control(gateway.repository, "engine").set("hang")
        with faults.callers(1, lambda: gateway.infer("engine", timeout_ms=1000), pause=0.1):
            wait_for(lambda: any(line.get("why") == "heal" for line in gateway.log_lines()))
            Control(gateway.repository, "engine").clear("hang")
            wait_for(lambda: gateway.infer("engine", timeout_ms=1000).is_success)
