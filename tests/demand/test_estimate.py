"""The estimate against simulated replicas, whose full rate is known."""

import pytest

from tests.demand.simulation import DemandSimulation

MODELS = {
    "plain": {"seconds": 0.05},
    "instances": {"seconds": 0.15, "instances": 3},
    "free batches": {"seconds": 0.4, "batch": 16},
    "costly rows": {"seconds": 0.05, "per_row": 0.02, "batch": 16},
    "merged": {"seconds": 0.1, "per_row": 0.02, "batch": 16, "merged": True},
    "merged alone": {"seconds": 0.2, "per_row": 0.01, "batch": 16, "merged": True, "loops": True},
}
EACH_MODEL = pytest.mark.parametrize("model", MODELS)


def near(value):
    return pytest.approx(value, rel=0.2)


@pytest.mark.slow
@EACH_MODEL
@pytest.mark.parametrize(
    "callers",
    [
        {"timeout": 2},
        {"timeout": 0.02},  # which nobody can meet
        {"timeout": 60, "patience": 0.5},
        {"timeout": 2, "evenly": True},
    ],
    ids=["usual", "hopeless", "hanging up", "evenly"],
)
def test_it_follows_the_load_within_30_s(model, callers):
    sim = DemandSimulation(**MODELS[model])
    if model == "merged alone" and callers["timeout"] < sim.seconds:
        sim.wanted_at(0.5, timeout=2)  # such callers never share a call, so they show no batch
    found = [sim.wanted_at(times, **callers) for times in (0.5, 4, 0.5, 0)]
    assert found == [near(0.5), near(4), near(0.5), 0]


@pytest.mark.slow
@EACH_MODEL
def test_it_adds_up_over_workers_and_gateways_whatever_the_replicas(model):
    sim = DemandSimulation(**MODELS[model], workers=2, gateways=2, replicas="abc")
    assert [sim.wanted_at(times, timeout=2) for times in (0.5, 4)] == [near(0.5), near(4)]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["free batches", "costly rows", "merged"])
@pytest.mark.parametrize("rows", [3, 9])
def test_requests_of_several_rows_fill_a_batch_only_as_far_as_they_fit(model, rows):
    sim = DemandSimulation(**MODELS[model])
    found = [
        sim.wanted_at(times, seconds=60, evenly=True, rows=rows, timeout=2) for times in (4, 0.5)
    ]
    assert found == [near(4), near(0.5)]


def test_a_long_queue_is_counted_once_and_is_demand_until_it_has_gone():
    sim = DemandSimulation(0.2)
    assert sim.wanted_at(4, timeout=600, evenly=True) == near(4)
    assert sim.wanted_at(0) == near(60 / 120) and sim.workers[0].scheduler.queued
    assert sim.wanted_at(0, seconds=65) == 0


def test_a_model_that_slows_down_wants_more():
    sim = DemandSimulation(**MODELS["costly rows"])
    sim.wanted_at(4, timeout=2)
    sim.replicas["a"].slowness = 2
    assert sim.wanted_at(0.25, timeout=2) == near(0.5)


def test_unequal_replicas_count_by_their_mean_rate():
    sim = DemandSimulation(0.05, replicas="ab")
    sim.replicas["b"].slowness = 2
    assert sim.wanted_at(3, timeout=2) == near(4)


def test_batches_that_never_fill_are_not_taken_to():
    sim = DemandSimulation(0.1, batch=16)
    sim.fullest = 3  # as if only so many requests in a row had one shape
    assert [sim.wanted_at(times, timeout=5) for times in (4, 0.5)] == [near(4), near(0.5)]


def test_other_clients_are_no_demand_and_do_not_slow_the_model():
    sim = DemandSimulation(0.05)
    sim.keep_calling_directly(8)
    assert sim.wanted_at(0) == 0
    assert sim.wanted_at(0.5, timeout=2) == near(0.5)


def test_one_slow_request_wants_one_replica():
    sim = DemandSimulation(200)
    sim.call(600)
    assert 0 < sim.wanted_at(0, seconds=100) < 1
    assert sim.wanted_at(0, seconds=150) == 0
    sim.call(600)
    assert sim.wanted_at(0, seconds=5) == 1


@pytest.mark.parametrize("fleet", [{}, {"workers": 2, "gateways": 2, "replicas": "ab"}])
@pytest.mark.parametrize("timeout", [0.3, 5])
def test_an_engine_shows_its_slots_once_it_has_been_full(fleet, timeout):
    sim = DemandSimulation(1, engine_slots=32, **fleet)
    assert sim.wanted_at(0.5, timeout=timeout) == near(16 / 256)
    assert [sim.wanted_at(times, timeout=timeout) for times in (4, 0.5)] == [near(4), near(0.5)]
