import orjson
import pytest

from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import ModelHealth, ProbeStatus, State


def replica(up=True, late=(), **states):
    models = {
        name: ModelHealth(ProbeStatus.ACCEPTED, 1.0, name in late, State(state), "because")
        for name, state in states.items()
    }
    return ReplicaHealth(up, models=models)


@pytest.mark.parametrize(
    ("replicas", "required", "why"),
    [
        ([], "all", "no Triton is reachable"),
        ([replica(up=False, a="absent")], "any", "no Triton is reachable"),
        ([replica()], "all", "Triton has no model loaded"),
        ([replica(a="healthy", b="unverified")], "all", ""),
        ([replica(a="healthy", b="hung")], "all", 'model "b" is hung: because'),
        ([replica(a="healthy", b="hung")], "any", ""),
        ([replica(a="failed", b="hung")], "any", "no model is healthy"),
        ([replica(a="healthy", b="hung")], ["a"], ""),
        ([replica(a="healthy")], ["a", "c"], 'model "c" is absent: it is not loaded'),
        ([replica(a="healthy", b="absent")], "all", 'model "b" is absent: because'),
        ([replica(a="healthy", b="absent", late="b")], "all", ""),
        ([replica(a="healthy", b="absent", late="b")], ["b"], 'model "b" is absent: because'),
        ([replica(a="hung", b="healthy"), replica(a="healthy", b="failed")], "all", ""),
    ],
)
def test_readiness(replicas, required, why):
    snapshot = HealthSnapshot(replicas={f"triton-{i}": each for i, each in enumerate(replicas)})
    assert snapshot.why_not_ready(required) == why


def test_a_snapshot_reaches_other_workers_whole():
    snapshot = HealthSnapshot("why", {"triton": replica(a="hung", b="healthy")}, ["b"])
    snapshot.replicas["triton"].needs_restart = "a is hung"
    received = HealthSnapshot.from_json(orjson.loads(orjson.dumps(snapshot)))
    assert received == snapshot
    assert received.needs_restart() == "a is hung"
    assert received.best("a").down and received.best("b").ready
