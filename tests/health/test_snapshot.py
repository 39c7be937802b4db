import orjson
import pytest

from gateway.health.snapshot import ReplicaHealth, Verdict
from gateway.health.state import ModelHealth, Probing, State


def replica(up=True, late=(), **states):
    models = {
        name: ModelHealth(Probing.ACCEPTED, 1.0, name in late, State(state), "because")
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
    verdict = Verdict(replicas={f"triton-{i}": each for i, each in enumerate(replicas)})
    assert verdict.why_not_ready(required) == why


def test_a_verdict_reaches_other_workers_whole():
    verdict = Verdict("why", {"triton": replica(a="hung", b="healthy")}, ["b"])
    verdict.replicas["triton"].needs_restart = "a is hung"
    received = Verdict.from_note(orjson.loads(orjson.dumps(verdict)))
    assert received == verdict
    assert received.needs_restart() == "a is hung"
    assert received.best("a").down and received.best("b").ready
