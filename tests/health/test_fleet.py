"""What the rules of health cost a large fleet, on a simulated clock."""

from collections import Counter

import pytest

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.health.evaluator import Circumstances, HealthEvaluator
from gateway.health.probes import Outcome, ProbeResult
from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import TRANSITIONS, Cause, ModelHealth, State, advance
from gateway.health.tracker import ModelTracker
from gateway.routing.observations import Observations
from gateway.tensors.model import Model, TensorSpec
from gateway.triton.catalog import Counters
from tests.health.simulation import Replica


class Fleet:
    """Every probe is answered in the tick in which it is sent."""

    def __init__(self, replicas, models, takes=lambda name: 0.002, **health):
        self.now, self.takes, self.sent = 1000.0, takes, []
        inputs = {"X": TensorSpec("X", "FP32", (1,))}
        found = {f"m{n}/1": Model(f"m{n}", "1", inputs, {}) for n in range(models)}
        self.replicas = [Replica(f"r{n}") for n in range(replicas)]
        for replica in self.replicas:
            replica.catalog.change_models(found)
            replica.catalog.change_counters(dict.fromkeys(found, Counters()), self.now)
        self.evaluator = HealthEvaluator(LiveSettings(Settings(health=health)), HealthSnapshot())
        self.run(3)
        states = [each.state for each in self.evaluator.snapshot.all_models()]
        assert states == ["healthy"] * replicas * len(found)

    def run(self, seconds):
        """Returns the replica and the name of each probe."""
        self.sent = []
        for _ in range(10 * seconds):
            self.now += 0.1
            for replica in self.replicas:
                replica.polled_at = self.now
            orders = self.evaluator.step(self.replicas, Circumstances(), self.now)
            while orders:
                tracker = (order := orders.pop()).tracker
                self.sent.append((tracker.replica.address, tracker.model.name))
                result = ProbeResult(Outcome.PASSED, self.takes(tracker.model.name))
                orders += self.evaluator.probe_ended(order, result, self.now)
        return self.sent


def test_a_few_idle_models_are_each_probed_at_the_interval():
    assert set(Counter(Fleet(2, 8).run(63)).values()) <= {30, 31, 32}


@pytest.mark.parametrize(("setting", "budget"), [(None, 10), (50, 50)])
def test_many_share_the_budget_evenly(setting, budget):
    counts = Counter(Fleet(5, 100, max_probes_per_second=setting).run(100))
    assert counts.total() == pytest.approx(100 * budget, rel=0.02) and len(counts) == 500
    assert max(counts.values()) - min(counts.values()) <= 1


def test_costly_probes_get_a_fifth_of_a_replicas_time_and_delay_no_cheap_one():
    fleet = Fleet(1, 20, takes=lambda name: 0.002 if name == "m0" else 0.15)
    counts = Counter(name for _, name in fleet.run(200))
    assert counts.pop("m0") >= 95 and len(counts) == 19
    assert counts.total() * 0.15 / 200 == pytest.approx(0.2, abs=0.02)


def test_a_suspect_does_not_wait_behind_idle_models():
    fleet = Fleet(5, 100)
    place = fleet.run(10)[-1]
    failure = Observations(failed=1, failed_at=fleet.now + 0.05)
    fleet.evaluator.observe((place[0], f"{place[1]}/1"), failure)
    assert place in fleet.run(3)


def test_a_quiet_fleet_costs_no_more_for_being_larger(monkeypatch):
    looks, update = Counter(), ModelTracker.update
    for models in (20, 200):
        fleet = Fleet(5, models)
        fleet.run(3)
        with monkeypatch.context() as patch:
            count = lambda *given, size=models: looks.update([size]) or update(*given)  # noqa: E731
            patch.setattr(ModelTracker, "update", count)
            fleet.run(20)
    assert looks[200] <= looks[20] <= 3 * 10 * 20


def test_each_finding_has_one_transition_and_only_a_new_model_waits_for_its_search():
    assert sorted(finding for finding, _, _ in TRANSITIONS) == sorted(Cause)
    searching = [Cause.UNDECIDED, Cause.REFUSES]
    new, serving = (ModelHealth("m", "1", None, state) for state in (State.ABSENT, State.HEALTHY))
    assert advance(new, searching, 1)[3:] == (State.ABSENT, Cause.FIRST_PROBE, 1)
    assert advance(serving, searching, 1)[3:] == (State.UNVERIFIED, Cause.REFUSES, 1)
