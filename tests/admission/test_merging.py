"""Jobs that wait together share a call."""

import random

import pytest

from gateway.admission.priority import Priority
from tests.admission.simulation import Simulation
from tests.admission.test_shares import TENANTS, of

KINDS = pytest.mark.parametrize("loops", [True, False])


@KINDS
def test_nothing_waits_for_an_idle_instance_and_the_rest_go_together(loops):
    sim = Simulation(0.5, batch=8, instances=2, loops=loops)
    first, second, *rest = [sim.call(60, merge_key="a") for _ in range(6)]
    assert first.permit and second.permit and not any(each.permit for each in rest)
    sim.run(0.51)
    assert len({each.permit for each in rest}) == 1 and rest[0].permit


def test_a_job_waits_for_no_call_that_is_unlike_it_nor_long_for_one_that_is_stuck():
    sim = Simulation(100, batch=8)
    sim.call(60, merge_key="a")
    assert sim.call(60, merge_key="b").permit
    held = sim.call(60, merge_key="a")
    sim.run(2)
    assert held.permit.granted_at == held.arrived + 1


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize(("load", "workers"), [(2, 1), (10, 1), (4, 2)])
def test_under_overload_the_calls_are_full_and_the_excess_is_refused_at_once(loops, load, workers):
    sim = Simulation(0.04, batch=16, workers=workers, loops=loops)
    sim.offer(400 * load, 6, merge_key="a")
    sim.run(6)
    assert sim.goodput(over=4) >= 0.95 and sim.share("late") <= 0.02
    assert sum(c.ended == c.arrived for c in sim.callers) > 0.8 * len(sim.callers) * (1 - 1 / load)


@KINDS
def test_a_load_that_fits_only_when_merged_is_never_refused(loops):
    sim = Simulation(0.2, batch=64, loops=loops)
    sim.offer(220, 10, timeout=1, merge_key="a")
    sim.run(11)
    assert sim.share("served") == 1


def test_tenants_get_their_shares_of_the_rows_and_light_ones_still_share_calls():
    sim = Simulation(0.04, batch=16, loops=True, tenants=TENANTS)
    for tenant, rate in ("a", 500), ("b", 1500), ("c", 10):
        sim.offer(rate, 6, tenant=tenant, timeout=1, merge_key="a")
    sim.run(6)
    a, b = (sim.served(4, of(sim, tenant)) for tenant in "ab")
    assert a / (a + b) == pytest.approx(0.75, abs=0.04)
    assert sim.share("served", of(sim, "c")) == 1 and sim.goodput(over=4) >= 0.95


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_keeps_the_invariants_and_leaves_nothing_behind(seed):
    pick = random.Random(seed).choice
    settings = {"limits": {"max_queued_requests": pick([5, 1000])}, "tenants": pick([{}, TENANTS])}
    sim = Simulation(0.02, 8, pick([1, 2]), replicas="ab", loops=pick([True, False]), **settings)
    for _ in range(20):
        job = {
            "merge_key": pick([None, "a", "a", "b"]),
            "rows": pick([1, 1, 3, 8]),
            "priority": pick(list(Priority)[1:]),
            "tenant": pick("abc"),
            "alone": pick([True, *[False] * 5]),
            "committed": pick([True, False, False]),
            "replicas": pick([None, None, frozenset("a")]),
        }
        sim.offer(30, 2, timeout=pick([0.05, 0.5, 5]), patience=pick([None, None, 0.03]), **job)
    sim.run(10)
    assert {"served", "shed", "late"} == {caller.result for caller in sim.callers}
    for worker in sim.workers:
        assert not (worker.undecided or worker.permits)
        assert not any(
            each.load or each.jobs or each.alone_inside for each in worker.replicas.values()
        )
