"""Cheap requests pass costly ones whose size shows it, and a split batch makes room for others."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from gateway.admission.piece_size import PieceSize, RecentTimeouts
from gateway.admission.priority import Priority
from tests.admission.simulation import Simulation


def short_and_long(short_rate, timeout=1, **more):
    sim = Simulation(0.01, **more)
    sim.offer(short_rate, 14, timeout=timeout, size=40)
    sim.offer(10, 14, timeout=timeout, work=30, size=1200)
    sim.run(14)
    later = [caller for caller in sim.callers if caller.arrived > sim.now - 12]
    return sim, [c for c in later if c.work == 1], [c for c in later if c.work > 1]


@pytest.mark.parametrize("settings", [{}, {"tenants": {"a": {"keys_file": "a"}}}])
def test_short_requests_are_served_and_long_ones_get_the_rest(settings):
    sim, short, long = short_and_long(40, **settings)
    assert sim.share("served", short) >= 0.95
    assert sim.share("late", short + long) < 0.02
    assert 0.01 * sim.served(12, short) + 0.3 * sim.served(12, long) >= 0.85 * 12


def test_a_flood_of_short_ones_does_not_starve_long_ones():
    sim, _, long = short_and_long(200)
    assert sim.served(12, long) >= 3


def test_a_size_that_was_once_slow_is_not_shut_out_of_a_busy_model():
    sim = Simulation(0.01)
    for size, work in [(40, 1), (1200, 100)] * 3:
        sim.call(timeout=60, work=work, size=size)
    sim.run(4)
    sim.keep_calling(4, size=40)
    sim.offer(10, 16, timeout=0.3, size=1200)
    sim.run(16)
    assert sim.share("served", [c for c in sim.callers if c.job.size == 1200][-30:]) == 1


def test_sizes_that_say_nothing_of_cost_change_nothing():
    def results(size):
        sim = Simulation(0.02)
        sim.offer(50, 6, size=100)
        sim.offer(50, 6, size=size)
        sim.run(6)
        return sim.share("served"), sim.goodput(over=5)

    assert results(100_000) == pytest.approx(results(100), abs=0.02)


def test_a_request_that_must_be_alone_is_and_takes_only_every_second_turn():
    sim = Simulation(0.04, batch=16)
    sim.keep_calling(8)
    sim.keep_calling(4, alone=True)
    sim.run(10)
    alone = [caller for caller in sim.callers if caller.job.alone]
    together = Counter(caller.ended for caller in sim.callers)
    assert {together[caller.ended] for caller in alone if caller.done()} == {1}
    assert 0.4 < sim.served(10, alone) * 0.04 / 10 <= 0.5


def test_nothing_follows_a_request_that_must_be_alone_while_triton_waits_to_fill_its_batch():
    sim = Simulation(10, batch=8, instances=2)
    sim.model = replace(sim.model, batch_delay=0.1)
    sim.workers[0].scheduler.add_replica("a", sim.model)
    alone, other = sim.call(60, alone=True), sim.call(60)
    sim.run(1)
    assert 0.1 < other.permit.granted_at - alone.permit.granted_at < 0.2


def test_a_request_that_must_be_alone_leaves_the_other_instances_working():
    sim = Simulation(0.04, batch=8, instances=4)
    for _ in range(16):
        sim.call(timeout=60, work=125 if len(sim.callers) in (0, 8) else 1)
    sim.keep_calling(1, alone=True, work=8)
    sim.offer(50, 4, timeout=1)
    sim.run(5)
    assert sim.share("served", [c for c in sim.callers if c.work == 1 and c.arrived > 100]) >= 0.95


def test_a_size_that_has_not_been_measured_borrows_no_cost():
    sim = Simulation(0.01)
    for size, work in [(40, 1), (1200, 70)] * 3:
        sim.call(timeout=60, work=work, size=size)
    sim.run(2.5)
    sim.keep_calling(2, size=40)
    sim.offer(10, 2, timeout=0.5, size=800)
    sim.run(2.5)
    assert sim.share("served", [c for c in sim.callers if c.job.size == 800]) >= 0.9


def test_a_batch_gives_way_only_to_recent_callers_of_no_lower_priority():
    sim = Simulation(0.02)
    timeouts = RecentTimeouts()
    timeouts.note(sim.job(0.15), sim.now)
    timeouts.note(sim.job(0.1, piece=True), sim.now)
    assert timeouts.shortest(Priority.LOW, sim.now) == pytest.approx(0.15)
    assert timeouts.shortest(Priority.HIGH, sim.now) == math.inf
    assert timeouts.shortest(Priority.LOW, sim.now + 6) == math.inf


def settled_size(fixed, per_row, timeouts):
    """With two pieces at once, on a model that takes up to 64 rows."""
    size = PieceSize(64, 2)
    for timeout in timeouts:
        rows = size.choose(timeout)
        if size.sent(rows):
            size.ended(rows, 2 * (fixed + per_row * rows))
    return size.choose(timeouts[-1])


@pytest.mark.parametrize("first", [math.inf, 0.15])
@pytest.mark.parametrize(
    ("fixed", "per_row", "timeout", "rows"),
    [
        pytest.param(0, 0.002, math.inf, 64, id="nobody is in a hurry"),
        pytest.param(0.001, 0.002, 0.15, 16, id="cost follows rows"),
        pytest.param(0.1, 0, 0.15, 64, id="smaller is no quicker"),
        pytest.param(0.01, 0.002, 0.1, 16, id="smaller still would waste the model"),
        pytest.param(0.01, 0.002, 0.01, 64, id="the others cannot be helped"),
    ],
)
def test_the_size_of_a_piece(first, fixed, per_row, timeout, rows):
    assert settled_size(fixed, per_row, [first] * 3 + [timeout] * 12) == rows


def test_costly_requests_are_served_beside_cheap_ones_that_never_pause():
    sim = Simulation(0.01)
    sim.keep_calling(16, size=40)
    sim.keep_calling(4, work=20, size=1200)
    sim.run(20)
    assert sim.share("served") == 1
    assert max(c.ended - c.arrived for c in sim.callers) < 2


def test_each_costly_size_gets_its_turns():
    sim = Simulation(0.01)
    for rate, work in (100, 1), (30, 3), (1, 30):
        sim.offer(rate, 40, timeout=1, work=work, size=100 * work)
    sim.run(40)
    assert sim.served(30, [c for c in sim.callers if c.work == 30]) >= 4
