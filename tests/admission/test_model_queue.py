import statistics
from concurrent.futures import Future

import pytest

from gateway.admission.priority_queue import QueueEntry
from gateway.context import Priority
from gateway.errors import Overloaded
from tests.admission.simulation import World


@pytest.mark.parametrize(
    ("seconds", "batch", "workers", "load"),
    [(0.02, 1, 2, 10), (0.04, 16, 1, 2), (0.02, 1, 10, 10), (0.04, 16, 4, 4)],
)
def test_overload_keeps_goodput_and_refuses_on_arrival(seconds, batch, workers, load):
    world = World(seconds, batch, workers)
    world.offer(load * batch / seconds, 10)
    world.run(10)
    assert world.goodput(over=9) >= 0.95
    assert world.share("late") <= 0.02
    assert statistics.median(c.ended - c.arrived for c in world.callers if c.result == "shed") == 0


def test_callers_that_hang_up_turn_the_queue_round():
    world = World(0.02)
    world.offer(200, 10, timeout=60, patience=0.5)
    world.run(10)
    assert world.goodput(over=10) >= 0.9


def test_moderate_load_is_never_refused():
    world = World(0.02, workers=2)
    world.offer(30, 120, timeout=1)
    world.run(125)
    assert world.share("served") == 1


@pytest.mark.parametrize("batch", [1, 16])
def test_patient_clients_are_never_refused_and_fill_the_batches(batch):
    world = World(0.04, batch, workers=2)
    for _ in range(64):
        world.keep_calling()
    world.run(20)
    assert world.share("shed") == world.share("late") == 0
    assert world.goodput(over=20) >= 0.95


def test_goodput_follows_a_model_that_slows_and_recovers():
    world = World(0.02, workers=2)
    world.offer(500, 20)
    world.run(5)
    for world.seconds in (0.1, 0.02):
        world.run(3)
        assert world.goodput(over=1) >= 0.85
        world.run(3)


def test_the_limit_grows_for_a_fast_model_and_shrinks_for_a_slow_one():
    world = World(0.0005)
    limit = world.gates[0].capacities["a"].limit
    for _ in range(32):
        world.keep_calling()
    world.run(3)
    assert limit.value >= 8
    world.seconds = 0.1
    world.run(5)
    assert limit.value <= 4


def test_a_slow_first_moment_does_not_turn_patient_callers_away():
    world = World(0.1)
    world.offer(2000, 0.5, timeout=25)
    world.run(0.5)
    world.seconds = 0.01
    world.run(25)
    assert world.share("served") == 1


def test_one_slow_call_locks_nobody_out():
    world = World(5)
    for _ in range(8):
        world.call(timeout=60)
    world.run(41)
    world.seconds = 0.01
    caller = world.call(timeout=0.1)
    world.run(1)
    assert caller.result == "served"


def test_high_is_served_and_low_is_shed():
    world = World(0.02)
    for priority in (Priority.HIGH, Priority.NORMAL, Priority.LOW):
        world.offer(25 if priority == Priority.HIGH else 50, 20, priority=priority)
    world.run(21)

    def served(priority):
        return statistics.mean(
            c.result == "served" for c in world.callers if c.entry.priority == priority
        )

    assert served(Priority.HIGH) > 0.99
    assert served(Priority.NORMAL) > 0.4
    assert served(Priority.LOW) < 0.05


def test_a_full_queue_sheds_the_newest_of_a_lower_priority():
    world = World(1, max_queued=2)
    *_, older, newer, extra = [world.call(timeout=60, priority=Priority.LOW) for _ in range(5)]
    high = world.call(timeout=60, priority=Priority.HIGH)
    world.run(10)
    assert [c.result for c in (older, newer, extra, high)] == ["served", "shed", "shed", "served"]
    assert high.ended < older.ended


def test_retry_after_is_the_time_that_the_queue_needs():
    world = World(0.1)
    for _ in range(100):
        world.call(timeout=60)
    world.run(2)
    with pytest.raises(Overloaded) as refusal:
        world.gates[0].screen(QueueEntry(world.now + 1))
    assert refusal.value.retry_after == pytest.approx(8, rel=0.2)


def test_max_queue_ms_keeps_the_queue_short():
    world = World(0.02, max_wait=0.1)
    world.offer(100, 10, timeout=60)
    world.run(11)
    assert max(c.ended - c.arrived for c in world.callers if c.arrived > 101) < 0.25


def test_the_gateways_own_cpu_counts_toward_the_wait():
    lag = 0.0
    world = World(0.02, cpu_wait=lambda: lag)
    for _ in range(20):
        world.call(timeout=60)
    world.run(0.2)
    world.gates[0].screen(QueueEntry(world.now + 1))
    lag = 1.0
    with pytest.raises(Overloaded):
        world.gates[0].screen(QueueEntry(world.now + 1))


def test_a_step_of_a_live_sequence_never_waits_behind_starts():
    world = World(10)
    gate = world.gates[0]
    while gate.try_enter(QueueEntry(200)):
        pass
    gate.wait(QueueEntry(200), Future())
    assert gate.try_enter(QueueEntry(200, Priority.URGENT, next_step=True))
