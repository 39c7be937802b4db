import pytest

from gateway.health.evidence import Evidence
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import Cause, ModelHealth

BECAUSE = "waiting for its first probe"


def replica(up=True, late=(), **states):
    """A name such as `a_2` is version 2 of `a`."""
    models = {}
    for given, state in states.items():
        name, _, version = given.partition("_")
        cause = Cause.FIRST_PROBE if up else Cause.REPLICA_DOWN
        health = ModelHealth(name, version or "1", Evidence(1, late=name in late), state, cause)
        models[f"{name}/{health.version}"] = health
    return ReplicaHealth(up, models=models)


@pytest.mark.parametrize(
    ("replicas", "required", "why"),
    [
        ([], "all", "no Triton is reachable"),
        ([replica(up=False, a="absent")], "any", "no Triton is reachable"),
        ([replica()], "all", "Triton has no model loaded"),
        ([replica(a="healthy", b="unverified")], "all", ""),
        ([replica(a="healthy", b="hung")], "all", 'model "b" is hung: ' + BECAUSE),
        ([replica(a="healthy", b="hung")], "any", ""),
        ([replica(a="failed", b="hung")], "any", "no model is healthy"),
        ([replica(a="healthy", b="hung")], ["a"], ""),
        ([replica(a="healthy")], ["a", "c"], 'model "c" is absent: it is not loaded'),
        ([replica(a="healthy", b="absent")], "all", 'model "b" is absent: ' + BECAUSE),
        ([replica(a="healthy", b="absent", late="b")], "all", ""),
        ([replica(a="healthy", b="absent", late="b")], ["b"], 'model "b" is absent: ' + BECAUSE),
        ([replica(a="hung", b="healthy"), replica(a="healthy", b="failed")], "all", ""),
        ([replica(a_9="hung", a_10="healthy")], "all", ""),
        ([replica(a_1="healthy", a_2="hung")], "all", 'model "a" is hung: ' + BECAUSE),
        ([replica(a_1="healthy"), replica(a_2="absent")], "all", ""),
        ([replica(a_1="healthy"), replica(up=False, a_2="absent")], "all", ""),
    ],
)
def test_readiness(replicas, required, why):
    snapshot = HealthSnapshot(replicas={f"triton-{i}": each for i, each in enumerate(replicas)})
    assert snapshot.why_not_ready(required) == why
