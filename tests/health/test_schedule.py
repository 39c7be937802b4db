"""Isolation of probes that may be refused, on a simulated clock."""

from types import SimpleNamespace

from gateway.health import schedule
from gateway.health.state import HealthRules, ModelHealth, ProbeStatus, State
from gateway.health.tracker import ModelTracker
from gateway.tensors.model import Model
from gateway.triton.catalog import Counters


def tracker(name, probe_status=ProbeStatus.UNTRIED, steps=(), step=False):
    model = Model(name=name, version="1", inputs={}, outputs={}, mixes_requests=True, steps=steps)
    replica = SimpleNamespace(epoch=1, catalog=SimpleNamespace(counters={name: Counters()}))
    health = ModelHealth(probe_status, 1.0, state=State.UNVERIFIED)
    return ModelTracker(replica, model, HealthRules(ensemble=bool(steps), step=step), health)


def test_a_first_probe_goes_once_every_worker_has_had_time_to_hold_callers():
    batched, other = tracker("batched"), tracker("other")
    assert not schedule.may_probe(batched, [batched, other], 0, now=100)
    assert schedule.not_paused([batched, other]) == ["other"]
    assert schedule.may_probe(batched, [batched, other], 0, now=100.3)


def test_a_probe_that_is_known_to_pass_holds_nobody():
    batched = tracker("batched", ProbeStatus.ACCEPTED)
    assert schedule.may_probe(batched, [batched], 0, now=100)
    assert schedule.not_paused([batched]) == ["batched"]


def test_an_ensembles_trial_holds_its_steps_and_gives_way_to_their_callers():
    ensemble, step = (
        tracker("ensemble", steps=("step",)),
        tracker("step", ProbeStatus.INDIRECT, step=True),
    )
    both = [ensemble, step]
    assert not schedule.may_probe(step, both, 0, now=100)
    assert not schedule.may_probe(ensemble, both, 0, now=100)
    assert schedule.not_paused(both) == []
    step.observations.busy = True
    assert not schedule.may_probe(ensemble, both, 0, now=100.3)
    assert schedule.not_paused(both) == ["ensemble", "step"]
