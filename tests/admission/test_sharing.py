"""A model that has other clients: direct ones, other workers and other gateways."""

import statistics

import pytest

from tests.admission.simulation import Simulation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("direct_first", [True, False])
@pytest.mark.parametrize(
    ("seconds", "batch", "workers", "callers"),
    [(0.04, 16, 1, 64), (0.04, 16, 4, 64), (0.04, 16, 1, 256), (0.02, 1, 1, 64), (0.02, 1, 2, 8)],
)
def test_the_gateway_gets_its_share_beside_direct_clients(
    seconds, batch, workers, callers, direct_first
):
    sim = Simulation(seconds, batch, workers)
    starts = [sim.keep_calling, sim.keep_calling_directly]
    for start in reversed(starts) if direct_first else starts:
        start(callers)
        sim.run(2)
    sim.run(6)
    assert 0.35 <= sim.goodput(over=6) <= 0.55
    assert sim.share("served") == 1


def test_the_share_follows_a_direct_load_that_grows_and_is_never_the_larger():
    sim = Simulation(0.02, 4, workers=2)
    sim.keep_calling(500)
    for more in (32, 32, 64):
        sim.keep_calling_directly(more)
        sim.run(12)
        assert 0.35 <= sim.goodput(over=4) <= 0.5


def test_the_share_gives_way_to_short_deadlines():
    sim = Simulation(0.02)
    sim.keep_calling_directly(10)  # they alone make a wait of 200 ms, and matching them, 370
    sim.keep_calling(50)
    sim.run(5)
    sim.offer(2, 20, timeout=0.35)
    sim.run(2)
    sim.callers.clear()
    sim.run(18)
    assert sim.share("served", [c for c in sim.callers if c.job.deadline < c.arrived + 1]) > 0.75


def after_a_direct_job(seconds, batch):
    sim = Simulation(seconds, batch)
    sim.keep_calling_directly(50 * batch, seconds=5)
    sim.offer(0.6 * batch / seconds, 5)
    sim.run(5)
    while sim.replicas["a"].busy:
        sim.run(0.01)
    sim.callers.clear()
    return sim


@pytest.mark.parametrize(("seconds", "batch"), [(0.04, 16), (0.02, 1)])
def test_a_direct_job_that_has_ended_is_forgotten(seconds, batch):
    sim = after_a_direct_job(seconds, batch)
    sim.run(2)
    sim.offer(0.6 * batch / seconds, 2)
    sim.run(3)
    assert sim.share("served") == 1


def test_batches_are_full_at_once_after_a_direct_job():
    sim = after_a_direct_job(0.04, 16)
    sim.keep_calling(64)
    sim.run(2)
    assert sim.goodput(over=2) >= 0.9


@pytest.mark.parametrize(
    ("seconds", "batch", "workers"), [(0.02, 1, 1), (0.02, 1, 2), (0.005, 1, 1), (0.04, 16, 1)]
)
def test_two_gateways_get_equal_shares_though_one_was_first(seconds, batch, workers):
    sim = Simulation(seconds, batch, workers, gateways=2)
    rate = 2 * batch / seconds
    for worker in sim.gateways[0]:
        sim.offer(rate / workers, 2, worker=worker)
    sim.run(2)
    sim.offer(2 * rate, 6)
    sim.run(6)
    for gateway in sim.gateways:
        assert 0.45 <= sim.goodput(4, [c for c in sim.callers if c.worker in gateway]) <= 0.55


@pytest.mark.parametrize(("gateways", "workers"), [(1, 8), (2, 1), (3, 1), (5, 1)])
def test_gateways_do_not_fill_tritons_queue_by_matching_each_other(gateways, workers):
    sim, lengths = Simulation(0.02, 1, workers, gateways), []
    sim.keep_calling(200)
    sim.run(20)
    sim.every(1, lambda: lengths.append(len(sim.replicas["a"].waiting)))
    sim.run(40)
    assert statistics.mean(lengths) <= max(3 * gateways, workers)


def test_many_gateways_keep_tritons_queue_within_the_deadline():
    sim = Simulation(0.04, 8, gateways=6)  # two batches from each would take 480 ms
    sim.offer(600, 8)
    sim.run(8)
    assert sim.goodput(over=5) >= 0.95


def test_a_deadline_that_the_others_make_impossible_costs_no_share():
    sim = Simulation(0.02)
    sim.keep_calling_directly(32)
    sim.keep_calling(64)
    sim.offer(1, 12, timeout=0.1)
    sim.run(12)
    assert sim.goodput(over=6) >= 0.35


def test_the_share_that_was_given_up_for_another_gateway_comes_back():
    sim = Simulation(0.02, gateways=3)
    for worker in sim.workers:
        sim.offer(100, 20, timeout=20, worker=worker)
    sim.run(140)
    sim.keep_calling_directly(32)
    sim.run(3)
    sim.keep_calling(64, worker=sim.workers[0])
    sim.run(12)
    assert sim.goodput(over=6) >= 0.35
