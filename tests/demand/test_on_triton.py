"""The metric on a real Triton. Each request adds its cost to it, divided by the window."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.demand.offers import WINDOW
from tests.support import repository as models
from tests.support.client import open_request
from tests.support.repository import tensor
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

SECONDS = 0.3  # of each execution. A probe takes none
BATCHES = "max_batch_size: 8 dynamic_batching {}"
TENSORS = tensor("input", "X", "FP32", [-1]) + tensor("output", "Y", "FP32", [-1])
MODELS = {
    "plain": models.puppet(instances=2),
    "batching": models.puppet(BATCHES),
    "merged": models.puppet("max_batch_size: 8"),
    "step": models.puppet(),
    "chain": models.ensemble(TENSORS, ("step", {"X": "X"}, {"Y": "Y"})),
    "engine": models.counter(),
    "unwanted": models.puppet(),
}
SETTINGS = {
    "workers": 2,
    "aliases": {"price": "plain"},
    "models": {
        "batching": {"merge": False},
        "merged": {"merge": True},
        "engine": {"max_inflight": 4},
    },
}


@pytest.fixture(scope="module")
def gateways(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demand")
    with (
        Triton(folder / "triton", MODELS) as triton,
        Gateway(folder / "a", triton, **SETTINGS) as one,
        Gateway(folder / "b", triton, **SETTINGS | {"workers": 1}) as other,
    ):
        yield one, other


def body(shape, **parameters):
    size = shape[0] * shape[-1]
    inputs = [{"name": "X", "datatype": "FP32", "shape": shape, "data": [1] * size}]
    return {"inputs": inputs, "parameters": {"sleep_ms": round(SECONDS * 1000), **parameters}}


def send(gateways, model, count, json, route="infer", **headers):
    def one(number):
        url = f"/v2/models/{model}/{route}"
        return gateways[number % 2].http.post(url, json=json, headers=headers).status_code

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(one, range(count)))


def wanted(gateways, **labels):
    return sum(gateway.metric("replicas_wanted", **labels) for gateway in gateways)


def assert_wants(gateways, model, seconds):
    """A busy machine makes executions longer, and never shorter."""
    wait_for(lambda: 0.8 * seconds < WINDOW * wanted(gateways, model=model) < 1.4 * seconds, 10)


def test_served_refused_and_abandoned_requests_count_alike_through_an_alias(gateways):
    assert send(gateways, "price", 12, body([1])) == [200] * 12
    assert 429 in send(gateways, "price", 60, body([1]), **{"X-Timeout-Ms": "700"})
    before = gateways[0].metric("requests_total", model="plain")
    for _ in range(40):
        open_request(gateways[0].port, body([1]), "/v2/models/plain/infer").close()
    wait_for(lambda: gateways[0].metric("requests_total", model="plain") == before + 40)
    assert_wants(gateways, "plain", 112 * SECONDS / 2)
    assert 'replicas_wanted{model="price"}' not in gateways[0].scrape()


@pytest.mark.parametrize("model", ["batching", "merged"])
def test_small_batches_count_as_their_part_of_full_ones(gateways, model):
    for _ in range(3):
        for rows in (1, 4):
            assert send(gateways, model, 2, body([rows, 1])) == [200] * 2
    assert_wants(gateways, model, 30 / 8 * SECONDS)


def test_a_split_batch_counts_by_its_rows(gateways):
    before = WINDOW * wanted(gateways, model="merged")
    assert send(gateways, "merged", 2, body([40, 1])) == [200] * 2
    assert_wants(gateways, "merged", before + 10 * SECONDS)


def test_an_ensemble_counts_for_itself_and_not_for_its_steps(gateways):
    assert send(gateways, "chain", 6, body([1])) == [200] * 6
    assert_wants(gateways, "chain", 6 * SECONDS)
    assert wanted(gateways, model="step") == 0


def test_an_engines_stream_counts_for_its_length_in_one_slot(gateways):
    order = {"count": 4, "pause_ms": 250}
    for _ in range(3):
        assert send(gateways, "engine", 6, order, "generate_stream") == [200] * 6
    assert_wants(gateways, "engine", 18 * 1.0 / 4)


def test_low_priority_bad_requests_and_probes_are_no_demand(gateways):
    assert send(gateways, "unwanted", 2, body([1]), **{"X-Priority": "low"}) == [200] * 2
    assert send(gateways, "unwanted", 2, body([2, 2])) == [400] * 2
    assert send(gateways, "unwanted", 2, body([1], status="INVALID_ARG")) == [400] * 2
    assert send(gateways, "made-up", 2, body([1])) == [404] * 2
    gateways[0].http.get("/health/deep?model=unwanted").raise_for_status()
    assert wanted(gateways, model="unwanted") == wanted(gateways, model="") == 0


def test_it_falls_to_zero_when_the_load_has_ended(gateways):
    assert send(gateways, "step", 2, body([1])) == [200] * 2
    assert wanted(gateways, model="step") > 0
    wait_for(lambda: wanted(gateways) == 0, every=1)
