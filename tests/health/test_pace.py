import pytest

from gateway.health.pace import EvaluationPace
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import Cause, ModelHealth, State


def with_model(**fields):
    health = ModelHealth("m", "1", 0, **{"state": State.HEALTHY, "warm": True, **fields})
    return HealthSnapshot("", {"a": ReplicaHealth(True, models={"m/1": health})})


def evaluations(cpu_seconds, snapshot):
    """Over ten seconds, with a tick every 0.1 s and a poll at every fifth."""
    pace, count = EvaluationPace(), 0
    for tick in range(100):
        if pace.is_due(tick // 5, snapshot, tick / 10):
            pace.evaluated(tick // 5, cpu_seconds, tick / 10)
            count += 1
    return count


def test_a_few_models_are_evaluated_at_every_tick():
    assert evaluations(0.002, with_model()) == 100


@pytest.mark.parametrize(
    "fields", [{}, {"state": State.HUNG}, {"warm": False, "cause": Cause.REPLICA_DOWN}]
)
def test_many_are_evaluated_at_every_poll(fields):
    assert evaluations(0.02, with_model(**fields)) == 20


@pytest.mark.parametrize("fields", [{"paused": True}, {"warm": False}])
def test_there_is_no_rest_while_callers_wait_for_a_probe(fields):
    assert evaluations(0.02, with_model(**fields)) == 100
