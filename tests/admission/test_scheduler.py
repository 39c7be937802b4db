import statistics

import pytest

from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.priority import Priority
from tests.admission.simulation import Simulation
from tests.support.shared import new_numbers


@pytest.mark.parametrize(
    ("seconds", "batch", "workers", "load"),
    [(0.02, 1, 2, 10), (0.04, 16, 1, 2), (0.02, 1, 10, 10), (0.04, 16, 4, 4), (0.2, 1, 1, 100)],
)
def test_overload_keeps_goodput_and_refuses_on_arrival(seconds, batch, workers, load):
    sim = Simulation(seconds, batch, workers)
    sim.offer(load * batch / seconds, 10)
    sim.run(10)
    assert sim.goodput(over=9) >= 0.95
    assert sim.share("late") <= 0.02
    assert statistics.mean(c.ended == c.arrived for c in sim.callers if c.result == "shed") > 0.8


def test_callers_that_hang_up_turn_the_queue_round():
    sim = Simulation(0.02)
    sim.offer(200, 10, timeout=60, patience=0.5)
    sim.run(10)
    assert sim.goodput(over=10) >= 0.9


def test_moderate_load_is_never_refused():
    sim = Simulation(0.02, workers=2)
    sim.offer(30, 120, timeout=1)
    sim.run(125)
    assert sim.share("served") == 1


@pytest.mark.parametrize("batch", [1, 16])
def test_patient_clients_are_never_refused_and_fill_the_batches(batch):
    sim = Simulation(0.04, batch, workers=2)
    sim.keep_calling(64)
    sim.run(20)
    assert sim.share("shed") == sim.share("late") == 0
    assert sim.goodput(over=20) >= 0.95


def test_goodput_follows_a_model_that_slows_and_recovers():
    sim = Simulation(0.02, workers=2)
    sim.offer(500, 20)
    sim.run(5)
    for sim.seconds in (0.1, 0.02):
        sim.run(3)
        assert sim.goodput(over=1) >= 0.85
        sim.run(3)


def test_the_limit_grows_for_a_fast_model_and_shrinks_for_a_slow_one():
    sim = Simulation(0.0005)
    limit = sim.workers[0].replicas["a"].limit
    sim.keep_calling(32)
    sim.run(3)
    assert limit.value >= 8
    sim.seconds = 0.1
    sim.run(5)
    assert limit.value <= 4


def test_a_slow_first_moment_does_not_turn_patient_callers_away():
    sim = Simulation(0.1)
    sim.offer(2000, 0.5, timeout=25)
    sim.run(0.5)
    sim.seconds = 0.01
    sim.run(25)
    assert sim.share("served") == 1


def test_one_slow_call_locks_nobody_out():
    sim = Simulation(5)
    for _ in range(8):
        sim.call(timeout=60)
    sim.run(41)
    sim.seconds = 0.01
    caller = sim.call(timeout=0.1)
    sim.run(1)
    assert caller.result == "served"


def test_high_is_served_and_low_is_shed():
    sim = Simulation(0.02)
    for priority in (Priority.HIGH, Priority.NORMAL, Priority.LOW):
        sim.offer(25 if priority == Priority.HIGH else 50, 20, priority=priority)
    sim.run(21)

    def served(priority):
        return statistics.mean(
            c.result == "served" for c in sim.callers if c.job.priority == priority
        )

    assert served(Priority.HIGH) > 0.99
    assert served(Priority.NORMAL) > 0.4
    assert served(Priority.LOW) < 0.05


def test_a_full_queue_sheds_the_newest_of_a_lower_priority():
    sim = Simulation(1, limits={"max_queued_requests": 2})
    *_, older, newer, extra = [sim.call(timeout=60, priority=Priority.LOW) for _ in range(5)]
    high = sim.call(timeout=60, priority=Priority.HIGH)
    sim.run(10)
    assert [c.result for c in (older, newer, extra, high)] == ["served", "shed", "shed", "served"]
    assert high.ended < older.ended


def fill(sim, **job):
    """Takes every permit, and returns the callers who hold them."""
    callers = []
    while (caller := sim.call(timeout=200, **job)).permit:
        callers.append(caller)
    caller.job.piece = True  # so that it is not taken for a caller who hangs up
    caller.worker.cancel(caller)
    return callers


def test_work_that_has_begun_is_neither_refused_nor_shed_by_a_full_queue():
    sim = Simulation(1, limits={"max_queued_requests": 2})
    fill(sim)
    begun = [sim.call(200, priority=Priority.LOW, committed=True).job for _ in range(3)]
    assert sim.call(200, priority=Priority.HIGH).error.reason == "queue_full"
    assert list(sim.workers[0].scheduler.waiting) == begun


def backlog(seconds=0.1):
    sim = Simulation(seconds)
    for _ in range(100):
        sim.call(timeout=60)
    sim.run(2)
    return sim


@pytest.mark.parametrize("committed", [False, True])
def test_a_turn_that_comes_too_late_is_refused_unless_the_work_has_begun(committed):
    caller = backlog().call(0.05, priority=Priority.HIGH, committed=committed)
    assert caller.result is None if committed else caller.error.reason == "deadline"


def test_retry_after_is_the_time_that_the_queue_needs():
    refusal = backlog().call(1, priority=Priority.LOW).error
    assert refusal.retry_after == pytest.approx(8, rel=0.2)


@pytest.mark.parametrize("seconds", [0.02, 5])
def test_max_queue_ms_keeps_the_queue_short(seconds):
    sim = Simulation(seconds, max_queue_ms=100)
    sim.offer(100, 10, timeout=60)
    sim.run(11)
    assert (
        max((c.permit.granted_at if c.permit else c.ended) - c.arrived for c in sim.callers) < 0.13
    )


def test_the_gateways_own_cpu_counts_toward_the_wait():
    lag = 0.0
    sim = Simulation(0.02, cpu_wait=lambda: lag)
    for _ in range(20):
        sim.call(timeout=60)
    sim.run(0.2)
    assert not sim.call(1).error
    lag = 1.0
    assert sim.call(1).error


def test_a_step_of_a_live_sequence_never_waits_behind_starts():
    sim = Simulation(10)
    fill(sim)
    sim.call(200)
    assert sim.call(200, priority=Priority.URGENT, next_step=True).permit


def two_replicas():
    sim = Simulation(10, replicas="ab")
    return sim, sim.workers[0]


def cap(worker, address, size):
    worker.replicas[address].cap, worker.replicas.capped = (
        MaxInflight(new_numbers(), address, "m", size),
        True,
    )


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("priority", [Priority.NORMAL, Priority.URGENT])
def test_a_release_costs_no_more_for_a_long_wait_on_another_replica(priority, capped, monkeypatch):
    sim, worker = two_replicas()
    if capped:
        cap(worker, "b", 2)
    for _ in range(1000):
        sim.call(200, priority=priority, replicas=frozenset("a"))
    running, _, behind = (sim.call(200) for _ in range(3))
    worker.tick()

    asked, serves = [], ReplicaCapacity.serves
    monkeypatch.setattr(ReplicaCapacity, "serves", lambda *both: asked.append(1) or serves(*both))
    worker.release(running.permit)
    assert behind.permit.address == "b"
    assert len(asked) < 20


def test_the_replica_with_less_to_do_is_chosen_though_it_was_used_last():
    sim, worker = two_replicas()
    assert sim.call(200, replicas=frozenset("a")).permit
    for _ in range(2):
        sim.now += 1
        permit = sim.call(200).permit
        assert permit.address == "b"
        worker.release(permit)


def test_pinned_and_free_jobs_keep_their_order_of_arrival():
    sim, worker = two_replicas()
    last = fill(sim, replicas=frozenset("a"))[-1]
    fill(sim)
    waiting = []
    for replicas in ("b", "a", None, "ab", "a", None):
        sim.now += 0.001
        waiting.append(sim.call(200, replicas=replicas and frozenset(replicas)))
    for caller in waiting[1:]:
        assert not caller.permit
        worker.release(last.permit)
        assert caller.permit.address == "a"
        last = caller
    assert list(worker.scheduler.waiting) == [waiting[0].job]


def test_a_replica_on_standby_is_used_only_while_no_other_is_better():
    sim, worker = two_replicas()
    a, b = worker.replicas.values()

    def picked():
        permits = [caller.permit for caller in fill(sim)]
        for permit in permits:
            worker.release(permit)
        return {permit.address for permit in permits}

    a.standby = Standby.COLD
    assert picked() == {"b"}
    b.ejection.until = sim.now + 1
    assert picked() == {"a"}
    a.ejection.until = sim.now + 2
    assert picked() == {"a", "b"}
    sim.now += 1
    assert picked() == {"b"}


def test_a_probe_passes_the_limit_but_not_max_inflight():
    sim = Simulation(10)
    cap(sim.workers[0], "a", 3)
    assert len(fill(sim)) == 2
    assert len(fill(sim, probe=True)) == 1


def test_callers_wait_out_a_probe_but_not_for_long_nor_past_their_deadline():
    sim = Simulation(0.01, max_queue_ms=100)
    sim.workers[0].scheduler.reserve(sim.workers[0].replicas["a"], 1, sim.now)
    hurried, patient, probe = sim.call(0.5), sim.call(60), sim.call(60, probe=True)
    assert probe.permit and sim.workers[0].scheduler.queued
    sim.run(5)
    assert "is being probed" in hurried.error.message and hurried.ended > hurried.arrived + 0.4
    assert patient.result == "served" and patient.ended == pytest.approx(
        patient.arrived + 3, abs=0.1
    )


@pytest.mark.parametrize("merge_key", [None, "key"])
def test_those_who_wait_are_told_at_once_when_the_model_fails(merge_key):
    sim = Simulation(10, batch=4, loops=True)
    callers = [sim.call(200, merge_key=merge_key) for _ in range(11)]
    worker = sim.workers[0]
    worker.replicas["a"].fault = "hung"
    worker.tick()
    assert {c.error.message for c in callers if not c.permit} == {'model "m" is hung; retry later'}
