"""Tenants that contend for one model."""

from collections import Counter

import pytest

from gateway.admission.budget import ByteBudget, ByteClaim
from gateway.admission.priority import Priority
from gateway.config.settings import Limits
from gateway.errors import Overloaded
from tests.admission.simulation import Simulation

pytestmark = pytest.mark.slow

TENANTS = {name: {"keys_file": name, "share": 3 if name == "a" else 1} for name in "abc"}
SHAPES = pytest.mark.parametrize(
    ("seconds", "batch", "instances"), [(0.02, 1, 1), (0.04, 1, 2), (0.08, 4, 1)]
)


def simulation(seconds=0.02, batch=1, workers=2, **more):
    return Simulation(seconds, batch, workers, tenants=TENANTS, **more)


def of(sim, tenant):
    return [caller for caller in sim.callers if caller.job.tenant == tenant]


def part_of_the_time(sim, tenant, over):
    work = Counter()
    for caller in sim.callers:
        if caller.result == "served" and caller.ended > sim.now - over:
            work[caller.job.tenant] += caller.work
    return work[tenant] / work.total()


@SHAPES
@pytest.mark.parametrize("workers", [1, 3])
def test_shares_hold_against_a_flood_of_high_priority(seconds, batch, instances, workers):
    sim = simulation(seconds, batch, workers, instances=instances)
    sim.offer(100, 20, tenant="a", timeout=1)
    sim.offer(400, 20, tenant="b", timeout=1, priority=Priority.HIGH)
    sim.offer(4, 20, tenant="c", timeout=1)
    sim.run(20)
    a, b = (sim.served(18, of(sim, tenant)) for tenant in "ab")
    assert a / (a + b) == pytest.approx(0.75, abs=0.04)
    assert sim.share("served", of(sim, "c")) >= 0.97
    assert sim.goodput(over=18) >= 0.9


@pytest.mark.parametrize("seed", range(2))
def test_a_light_tenant_with_a_short_deadline_is_served(seed):
    sim = simulation(seed=seed)
    sim.offer(100, 20, tenant="a")
    sim.offer(400, 20, tenant="b", priority=Priority.HIGH)
    sim.offer(4, 20, tenant="c")
    sim.run(20)
    assert sim.share("served", of(sim, "c")) >= 0.97
    assert sim.goodput(over=18) >= 0.9


@pytest.mark.parametrize(("workers", "instances"), [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("slower", [5, 0.2])
def test_a_share_is_of_time_and_not_of_requests(workers, instances, slower):
    sim = simulation(workers=workers, instances=instances)
    sim.keep_calling(40, tenant="b")
    sim.keep_calling(40, tenant="c", work=slower)
    sim.run(20)
    assert part_of_the_time(sim, "c", over=15) == pytest.approx(0.5, abs=0.06)


@SHAPES
def test_shares_hold_when_each_tenant_has_reached_another_worker(seconds, batch, instances):
    sim = simulation(seconds, batch, instances=instances)
    sim.keep_calling(40, tenant="a", worker=sim.workers[0])
    sim.keep_calling(40, tenant="b", worker=sim.workers[1])
    sim.run(20)
    assert part_of_the_time(sim, "a", over=15) == pytest.approx(0.75, abs=0.05)
    assert sim.goodput(over=15) >= 0.95


@pytest.mark.parametrize(("slots", "workers"), [(4, 1), (4, 2), (16, 2)])
def test_tenants_share_an_engine_that_hides_its_queue(slots, workers):
    sim = simulation(0.5, workers=workers, engine_slots=slots)
    sim.offer(6 * slots, 60, tenant="a", timeout=2)
    sim.offer(2 * slots, 60, tenant="b", timeout=2, work=4)
    sim.offer(slots / 10, 60, tenant="c", timeout=2)
    sim.run(10)
    sim.callers.clear()
    sim.run(50)
    a, b = (part_of_the_time(sim, tenant, over=50) for tenant in "ab")
    assert a / (a + b) == pytest.approx(0.75, abs=0.08)
    assert sim.share("served", of(sim, "c")) >= 0.9
    busy = sum(0.5 * caller.work for caller in sim.callers if caller.result == "served")
    assert busy / 50 / slots >= 0.9


@pytest.mark.parametrize("streams", [True, False])
def test_an_engine_with_room_is_not_held_back(streams):
    sim = simulation(0.5, engine_slots=200)
    sim.replicas["a"].streams = streams
    sim.offer(60, 30, tenant="a", timeout=60, work=lambda: sim.rng.choice([0.2, 1, 6]))
    sim.run(5)
    sim.callers.clear()
    sim.run(25)
    assert max(each.permit.granted_at - each.arrived for each in sim.callers) == 0


def test_a_request_can_queue_behind_nothing_but_a_probe():
    sim = simulation()
    waiting, probe = sim.workers[0].scheduler.waiting, sim.job(1, Priority.URGENT, probe=True)
    probe.work = 0
    waiting.add(probe)
    assert waiting.ahead_of(sim.job(1, tenant="a"), sim.now) == (1, 0)


def test_an_idle_share_is_lent_and_not_saved_up():
    sim = simulation()
    sim.keep_calling(40, tenant="b")
    sim.run(20)
    assert sim.goodput(over=15) >= 0.97
    sim.keep_calling(40, tenant="c")
    sim.run(3)
    assert part_of_the_time(sim, "c", over=3) == pytest.approx(0.5, abs=0.08)


def test_a_full_queue_sheds_from_the_tenant_that_filled_it():
    sim = simulation(limits={"max_queued_requests": 20})
    sim.offer(500, 10, tenant="b", timeout=60, priority=Priority.HIGH)
    sim.offer(10, 10, tenant="c", timeout=60, priority=Priority.LOW)
    sim.run(10)
    assert sim.share("served", of(sim, "c")) == 1


@pytest.mark.parametrize("size", [1000, 200_000, 4_000_000])
@pytest.mark.parametrize("priority", ["HIGH", "NORMAL", "LOW"])
def test_a_flood_leaves_the_others_room_in_the_byte_budget(size, priority):
    budget, limits = ByteBudget(), Limits(max_queued_bytes="32MiB")

    def claim(tenant, size, priority=Priority.NORMAL):
        claim = ByteClaim(budget, limits)
        claim.tenant = tenant
        claim.assign("m", priority)
        claim.grow(size)

    with pytest.raises(Overloaded):
        while True:
            claim("b", size, Priority[priority])
    claim("c", 4_000_000)
    claim("a", 4_000_000)
    assert budget.held <= limits.max_queued_bytes
