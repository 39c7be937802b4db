"""Seeded mixes of models, callers and faults, against the rules of health."""

import random

import pytest

from tests.health.simulation import ACCEPTS, Call, Simulation

pytestmark = pytest.mark.slow

HANG_FOUND_WITHIN, POISON_FOUND_WITHIN = 15, 12


def working(seed):
    """A model that works, under a random mix of good, bad, slow and other clients' requests."""
    rng = random.Random(seed)
    replicas, instances = rng.choice([1, 2, 3]), rng.choice([1, 2, 4])
    accepts = rng.choice(list(ACCEPTS))
    sim = Simulation(replicas, instances, rng.choice([1, 8]), accepts, seed)
    assert sim.run(5, until=sim.ready) is not None
    return sim, rng, accepts


def add_callers(sim, rng, seconds):
    sim.offer(rng.choice([2, 10, 40]), seconds)
    if rng.random() < 0.5:
        sim.offer(rng.choice([1, 20]), seconds, bad=True)


@pytest.mark.parametrize("seed", range(60))
def test_a_working_model_is_never_called_down_and_no_probe_hurts_a_caller(seed):
    sim, rng, _ = working(seed)
    for _ in range(3):
        phase = rng.choice(["idle", "callers", "bad callers", "flooded", "slow", "long", "cold"])
        if phase == "bad callers":
            sim.offer(30, 15, bad=True)
        elif phase == "flooded":  # by another client, with a queue far longer than the threshold
            sim.offer(30 * sim.model.capacity, 10, takes=0.1, direct=True)
            sim.offer(1, 10)
        elif phase == "slow":
            sim.offer(0.2, 15, takes=rng.uniform(1, 9))
        elif phase == "long" and sim.model.instances > 1:  # with one, it cannot be told from a hang
            sim.call(Call(rng.uniform(11, 60), arrived=sim.now))
        elif phase == "cold":
            sim.restart(warm_up=2)
        if phase in ("callers", "cold") or (phase == "long" and rng.random() < 0.5):
            add_callers(sim, rng, 15)
        sim.run(16)
        sim.run(100, until=lambda: not any(replica.calls() for replica in sim.replicas))
    assert not (sim.ever_down or sim.ever_ejected or sim.restarts_due)
    assert not sim.outcomes["unavailable"] and not sim.outcomes["failed by probe"]


@pytest.mark.parametrize("seed", range(100, 140))
def test_a_hang_is_found_in_time_and_ends_with_it(seed):
    sim, rng, accepts = working(seed)
    if accepts in ("nothing", "callers' shapes") or rng.random() < 0.5:
        sim.offer(20, 60)
        add_callers(sim, rng, 60)
    sim.run(rng.uniform(3, 8))
    sim.replicas[0].hung = True
    assert sim.run(HANG_FOUND_WITHIN, until=lambda: sim.health().state == "hung") is not None
    assert sim.ready() == (len(sim.replicas) > 1)
    assert sim.run(16, until=lambda: sim.restarts_due) is not None
    sim.replicas[0].hung = False
    assert sim.run(5, until=lambda: sim.health().ready) is not None
    assert sim.ever_down == {"r0"}


@pytest.mark.parametrize("seed", range(200, 260))
def test_a_poisoned_replica_is_left_in_time_and_all_of_them_turn_the_gateway_unready(seed):
    sim, _, accepts = working(seed)
    sim.offer(50, 60)
    sim.run(8)
    sim.outcomes.clear()
    *first, last = sim.replicas
    for replica in first:
        replica.poisoned = True
    sim.run(16)
    assert sim.outcomes["served"] >= 0.97 * sim.outcomes.total() > 0
    assert sim.ready() and last.address not in sim.ever_down | sim.ever_ejected

    last.poisoned = True
    found = sim.run(POISON_FOUND_WITHIN, until=lambda: not sim.ready())
    # With no probe that has passed, the failures may be the callers' own.
    assert (found is None) == (accepts == "nothing")


@pytest.mark.parametrize("seed", range(300, 320))
def test_a_replica_that_returns_cold_gets_callers_only_after_its_probe(seed):
    rng = random.Random(seed)
    accepts = rng.choice(["anything", "ones", "callers' shapes"])
    sim = Simulation(rng.choice([1, 2]), 1, rng.choice([1, 8]), accepts, seed)
    sim.offer(30, 20)
    sim.run(6)
    sim.restart(warm_up=2)
    sim.run(10)
    assert sim.replicas[0].seen.served and not sim.outcomes["met a cold replica"]
