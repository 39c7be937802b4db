import statistics
from concurrent.futures import Future

import pytest

from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.entry import Priority
from gateway.admission.max_inflight import MaxInflight
from gateway.errors import Overloaded
from tests.admission.simulation import Simulation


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
    assert statistics.median(c.ended - c.arrived for c in sim.callers if c.result == "shed") == 0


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
    limit = sim.queues[0].capacities["a"].limit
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
            c.result == "served" for c in sim.callers if c.entry.priority == priority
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


def test_work_that_has_begun_is_neither_refused_nor_shed_by_a_full_queue():
    sim = Simulation(1, limits={"max_queued_requests": 2})
    queue = sim.queues[0]
    while queue.try_enter(sim.entry(200)):
        pass
    begun = [sim.entry(200, Priority.LOW, committed=True) for _ in range(3)]
    for entry in begun:
        queue.wait(entry, Future())
    with pytest.raises(Overloaded):
        queue.wait(sim.entry(200, Priority.HIGH), Future())
    assert list(queue.waiting) == begun


@pytest.mark.parametrize("committed", [False, True])
def test_a_turn_that_comes_too_late_is_refused_unless_the_work_has_begun(committed):
    sim = Simulation(0.1)
    for _ in range(100):
        sim.call(timeout=60)
    sim.run(2)
    queue, outcome = sim.queues[0], Future()
    queue.wait(entry := sim.entry(sim.now + 60, Priority.HIGH, committed=committed), outcome)
    entry.deadline = sim.now + 0.05
    queue.dispatch()
    assert (entry in queue.waiting) == committed
    assert committed or outcome.exception(timeout=0).reason == "deadline"


def test_retry_after_is_the_time_that_the_queue_needs():
    sim = Simulation(0.1)
    for _ in range(100):
        sim.call(timeout=60)
    sim.run(2)
    with pytest.raises(Overloaded) as refusal:
        sim.queues[0].shedding.refuse_if_hopeless(sim.entry(sim.now + 1, Priority.LOW))
    assert refusal.value.retry_after == pytest.approx(8, rel=0.2)


def test_max_queue_ms_keeps_the_queue_short():
    sim = Simulation(0.02, max_queue_ms=100)
    sim.offer(100, 10, timeout=60)
    sim.run(11)
    assert max(c.ended - c.arrived for c in sim.callers if c.arrived > 101) < 0.25


def test_the_gateways_own_cpu_counts_toward_the_wait():
    lag = 0.0
    sim = Simulation(0.02, cpu_wait=lambda: lag)
    for _ in range(20):
        sim.call(timeout=60)
    sim.run(0.2)
    sim.queues[0].shedding.refuse_if_hopeless(sim.entry(sim.now + 1))
    lag = 1.0
    with pytest.raises(Overloaded):
        sim.queues[0].shedding.refuse_if_hopeless(sim.entry(sim.now + 1))


def test_a_step_of_a_live_sequence_never_waits_behind_starts():
    sim = Simulation(10)
    queue = sim.queues[0]
    while queue.try_enter(sim.entry(200)):
        pass
    queue.wait(sim.entry(200), Future())
    assert queue.try_enter(sim.entry(200, Priority.URGENT, next_step=True))


def two_replicas():
    sim = Simulation(10, replicas="ab")
    return sim, sim.queues[0]


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("priority", [Priority.NORMAL, Priority.URGENT])
def test_a_release_costs_no_more_for_a_long_wait_on_another_replica(
    priority, capped, tmp_path, monkeypatch
):
    sim, queue = two_replicas()
    if capped:
        queue.capacities["b"].cap = MaxInflight(tmp_path / "cap", 2, lambda: sim.now)
    pinned = {"priority": priority, "replicas": frozenset("a")}
    while queue.try_enter(sim.entry(200, **pinned)):
        pass
    for _ in range(1000):
        queue.wait(sim.entry(200, **pinned), Future())
    running = [sim.entry(200), sim.entry(200)]
    assert all(map(queue.try_enter, running))
    queue.wait(behind := sim.entry(200), Future())

    asked, serves = [], ReplicaCapacity.serves
    monkeypatch.setattr(ReplicaCapacity, "serves", lambda *both: asked.append(1) or serves(*both))
    queue.release(running[0])
    assert behind.address == "b"
    assert len(asked) < 10


def test_the_replica_with_less_to_do_is_chosen_though_it_was_used_last():
    sim, queue = two_replicas()
    assert queue.try_enter(sim.entry(200, replicas=frozenset("a")))
    for _ in range(2):
        sim.now += 1
        entry = sim.entry(200)
        assert queue.try_enter(entry) and entry.address == "b"
        queue.release(entry)


def test_pinned_and_free_entries_keep_their_order_of_arrival():
    sim, queue = two_replicas()
    while queue.try_enter(running := sim.entry(200, replicas=frozenset("a"))):
        last = running
    while queue.try_enter(sim.entry(200)):
        pass
    waiting = [
        sim.entry(200, replicas=r and frozenset(r)) for r in ("b", "a", None, "ab", "a", None)
    ]
    for entry in waiting:
        sim.now += 0.001
        assert not queue.try_enter(entry)
        queue.wait(entry, Future())
    for entry in waiting[1:]:
        queue.release(last)
        assert entry.address == "a"
        last = entry
    assert list(queue.waiting) == waiting[:1]


def test_a_replica_on_standby_is_used_only_while_no_other_is_better():
    sim, queue = two_replicas()
    a, b = queue.capacities.values()

    def picked():
        entries = [sim.entry(200) for _ in range(4)]
        granted = [entry for entry in entries if queue.try_enter(entry)]
        for entry in granted:
            queue.release(entry)
        return {entry.address for entry in granted}

    a.standby = Standby.COLD
    assert picked() == {"b"}
    b.ejection.until = sim.now + 1
    assert picked() == {"a"}
    a.ejection.until = sim.now + 2
    assert picked() == {"a", "b"}
    sim.now += 1
    assert picked() == {"b"}


def test_a_probe_passes_the_limit_but_not_max_inflight(tmp_path):
    sim = Simulation(10)
    queue = sim.queues[0]
    queue.capacities["a"].cap = MaxInflight(tmp_path / "cap", 3, lambda: sim.now)
    assert [queue.try_enter(sim.entry(200)) for _ in range(3)] == [True, True, False]
    assert [queue.try_enter(sim.entry(200, probe=True)) for _ in range(2)] == [True, False]
