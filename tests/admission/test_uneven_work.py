"""Replicas, deadlines, costs and arrivals that differ."""

import re
import statistics

import pytest

from gateway.errors import Overloaded
from tests.admission.mixes import Mix, ratios
from tests.admission.simulation import Simulation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("batch", "instances", "workers"), [(1, 4, 1), (1, 4, 4), (16, 1, 1)])
def test_a_slow_replica_is_avoided_and_used_again_once_it_recovers(batch, instances, workers):
    sim = Simulation(0.02, batch, workers, instances=instances, replicas="ab")
    sim.offer(100, 22, timeout=0.15)
    sim.run(2)
    sim.replicas["b"].slowness = 10
    sim.callers.clear()
    sim.run(8)
    assert sim.share("served") >= 0.97
    sim.replicas["b"].slowness = 1
    sim.run(12)
    assert statistics.mean(c.permit.address == "b" for c in sim.callers[-200:] if c.permit) > 0.3


def test_a_slow_replica_still_serves_those_who_have_the_time():
    sim = Simulation(0.02, replicas="ab")
    sim.replicas["b"].slowness = 4
    sim.offer(200, 10)
    sim.run(10)
    assert sim.goodput(over=8) >= 0.97


def hurried_and_patient(sim):
    hurried = [c for c in sim.callers if c.job.deadline < c.arrived + 1]
    return hurried, [c for c in sim.callers if c.job.deadline > c.arrived + 1]


@pytest.mark.parametrize(
    ("patient", "workers", "gateways"), [(100, 1, 1), (100, 4, 1), (100, 1, 2), (1000, 1, 1)]
)
def test_short_deadlines_pass_long_ones_and_both_are_met(patient, workers, gateways):
    sim = Simulation(0.02, 1, workers, gateways)
    sim.keep_calling(patient, timeout=30)
    sim.offer(10, 32)
    sim.run(32)
    hurried, patient = hurried_and_patient(sim)
    assert sim.share("served", hurried) >= 0.98
    assert sim.share("served", patient) == 1


@pytest.mark.parametrize("hurry", [{"timeout": 0.5}, {"timeout": 60, "patience": 0.5}])
def test_a_flood_of_hurried_callers_does_not_starve_patient_ones(hurry):
    sim = Simulation(0.02)
    sim.offer(200, 20, **hurry)
    sim.run(2)
    patient = [sim.call(timeout=30) for _ in range(100)]
    sim.run(15)
    assert {caller.result for caller in patient} == {"served"}
    assert sim.goodput(over=15) >= 0.95


@pytest.mark.parametrize(("workers", "seed"), [(1, 1), (1, 2), (2, 3)])
def test_a_few_costly_requests_do_not_turn_patient_callers_away(workers, seed):
    sim = Simulation(0.001, 1, workers, instances=4, seed=seed)
    sim.offer(100, 30, timeout=10, work=lambda: sim.rng.choices([1, 200, 2000], [95, 4, 1])[0])
    for _ in range(4):  # every instance at once
        sim.at(sim.now + 10, lambda: sim.call(timeout=10, work=2000))
    sim.run(40)
    assert sim.share("served") >= 0.99


@pytest.mark.parametrize(
    ("seconds", "batch", "workers", "count"),
    [(0.02, 1, 1, 300), (0.02, 1, 2, 300), (0.04, 16, 1, 2000)],
)
def test_a_burst_after_a_rest_is_refused_as_soon_as_the_rate_shows(seconds, batch, workers, count):
    sim = Simulation(seconds, batch, workers)
    sim.offer(100, 2)
    sim.run(17)
    burst = [sim.call(timeout=1) for _ in range(count)]
    sim.run(1)
    assert statistics.median(c.ended - c.arrived for c in burst if c.result == "shed") <= 0.3
    assert sim.goodput(over=1) >= 0.88
    assert sim.share("late", burst) == 0


def test_a_stall_as_a_burst_begins_does_not_cost_those_who_can_be_served():
    sim = Simulation(0.02)
    sim.call(timeout=1, work=10)
    for _ in range(300):
        sim.call(timeout=1)
    sim.run(1)
    assert sim.served(over=1) >= 38  # of 40


def test_nothing_is_sent_behind_work_that_would_make_it_late():
    sim = Simulation(0.1)
    sim.offer(40, 20, timeout=0.15)  # too short for two executions
    sim.run(20)
    assert sim.goodput(over=18) >= 0.8


def run_pieces(sim, pieces, timeout, pace=lambda index: 1):
    """Two at a time, as the pipeline does. Returns the pieces that ran, and any refusal."""
    ended = []
    try:
        batch = sim.workers[0].scheduler.split(sim.job(timeout), pieces, sim.now)
        sent = 0

        def send():
            nonlocal sent
            if (sent := sent + 1) <= pieces:
                sim.call(timeout=1e6, work=pace(sent), then=piece_ended)

        def piece_ended():
            ended.append(sim.now)
            batch.piece_ended(1, sim.now)
            send()

        send(), send()
        sim.run(timeout)
    except Overloaded as refusal:
        return len(ended), refusal
    return len(ended), None


@pytest.mark.parametrize(("timeout", "most"), [(2, 10), (60, 150)])
def test_a_batch_that_cannot_end_in_time_is_refused_early_and_told_what_fits(timeout, most):
    ran, refusal = run_pieces(Simulation(0.02), 4500, timeout)
    assert ran <= most
    fit = int(re.search(r"about (\d+) items would fit", refusal.message)[1])
    assert fit >= 0.7 * timeout / 0.02
    assert run_pieces(Simulation(0.02), fit, timeout) == (fit, None)


def test_such_a_batch_does_not_run_at_all_where_the_rate_is_known():
    sim = Simulation(0.02)
    sim.offer(100, 2)
    sim.run(3)
    ran, refusal = run_pieces(sim, 1000, 2)
    assert (ran, refusal.reason) == (0, "deadline")


def test_a_batch_whose_deadline_passed_while_it_was_decoded_is_left_to_its_timer():
    sim = Simulation(0.02)
    batch = sim.workers[0].scheduler.split(sim.job(-0.001), 100, sim.now)
    for index in range(100):
        batch.piece_ended(1, sim.now + index)


def test_a_batch_that_lost_its_time_at_the_start_is_not_told_that_more_would_fit():
    _, refusal = run_pieces(Simulation(0.02), 60, 2, lambda index: 75 if index == 1 else 1)
    needed, rows, left, fit = map(int, re.findall(r"\d+", refusal.message))
    assert needed > left and 0 < fit < rows


def test_costly_calls_do_not_shut_batches_out_of_a_model_that_has_rested():
    sim = Simulation(0.02)
    for _ in range(5):
        sim.call(timeout=60, work=100)
    sim.run(10.2)
    assert run_pieces(sim, 20, 3)[0] == 0
    sim.run(0.5)
    assert run_pieces(sim, 20, 3)[0] == 0  # and such refusals do not put off the rest
    sim.run(0.6)
    assert run_pieces(sim, 20, 3) == (20, None)


def test_a_batch_that_fits_is_not_refused_for_a_slow_start():
    def pace(index):
        return 50 if index == 1 else 3 if index < 10 else 1

    assert run_pieces(Simulation(0.02), 350, 10, pace) == (350, None)


def test_with_equal_costs_goodput_is_near_that_of_a_scheduler_that_knows_everything():
    small = [mix for mix in map(Mix.draw, range(100)) if mix.batch == 1 and mix.costs == "even"]
    found = ratios([mix.seed for mix in small if mix.seconds <= 0.05 and mix.instances == 1][:8])
    assert statistics.median(value for value, _ in found) >= 0.97
    assert found[0][0] >= 0.8, found[0]


def test_a_batch_that_fits_is_not_refused_for_a_burst_of_other_callers():
    sim = Simulation(0.02)
    sim.offer(100, 4)
    assert run_pieces(sim, 1000, 40) == (1000, None)
