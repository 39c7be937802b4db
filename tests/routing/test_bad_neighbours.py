"""Bad input fails a whole batch, but a good request that was in it is served all the same."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.health import faults
from tests.support.repository import ModelSource, both, ensemble, parameters, tensor
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

BATCHING = both("TEXT", "BYTES", [1]) + "max_batch_size: 8 dynamic_batching {}\n"
SOURCES = dict.fromkeys(
    ("raising", "refusing", "billing", "step"),
    ModelSource("quoting", BATCHING + parameters(seconds=0.02)),
)
SOURCES["pipeline"] = ensemble(
    tensor("input", "TEXT", "BYTES", [1])
    + tensor("output", "OUT", "BYTES", [1])
    + "max_batch_size: 8",
    ("step", {"TEXT": "TEXT"}, {"TEXT": "OUT"}),
)
SOURCES["broken"] = ModelSource("quoting", BATCHING + parameters(seconds=0.1))


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES, FEW_THREADS) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("gateway"), {"billing": {"retry": False}}
    with Gateway(folder, triton, workers=1, models=models) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "how"), [("raising", "raise"), ("refusing", "INVALID_ARG"), ("pipeline", "raise")]
)
def test_every_good_request_is_served(gateway, model, how):
    def bad():  # with new input, on a new connection, so that it is never known
        body = {"model": model, "inputs": {"TEXT": f"{how} {len(good)}"}}
        return httpx.post(f"{gateway.url}/infer", json=body, verify=False, timeout=60)

    with (
        faults.callers(4, lambda: gateway.infer(model, {"TEXT": "hi"})) as good,
        faults.callers(1, bad) as failed,
    ):
        wait_for(lambda: gateway.metric("retries_total", model=model, reason="shared_batch") > 30)
    assert good and all([*each.json()["outputs"].values()] == [["hi"]] for each in good)
    assert {response.status_code for response in failed} == {502 if how == "raise" else 400}


def test_with_retry_false_nothing_runs_twice(gateway, triton):
    def send(id, text):
        return gateway.infer("billing", {"TEXT": text}, id=str(id)).status_code

    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(send, range(60), ["raise x", "hi", "hi"] * 20))
    assert statuses.count(502) > 20
    assert sorted(map(int, triton.control("billing").lines())) == list(range(60))


def test_a_model_that_fails_everything_is_found_and_costs_few_second_runs(gateway, triton):
    faults.wait_for_state(gateway, "broken", "healthy")
    triton.control("broken").set("broken")
    with faults.callers(48, lambda: gateway.infer("broken", {"TEXT": "hi"}), pause=0.1):
        faults.wait_for_state(gateway, "broken", "failed")
    assert 0 < gateway.metric("retries_total", model="broken", reason="shared_batch") <= 20
