"""Settings, targets, spare capacity and what counts, with no I/O."""

import dataclasses

import pytest
import yaml

from gateway.config.reload import without_restart
from gateway.config.settings import Settings
from gateway.errors import (
    DeadlineExceeded,
    ModelError,
    Overloaded,
    ReplicaLost,
    SetupError,
    Unavailable,
)
from gateway.rollouts.limits import why_not_shadowed
from gateway.rollouts.published import Stage
from gateway.rollouts.spare import MAX_RUNNING, Allowance, Crowding
from gateway.rollouts.targets import with_rollouts
from gateway.rollouts.trial import Trial
from gateway.routing.aliases import by_weight
from gateway.tensors.model import Model
from gateway.triton.catalog import Catalog, Counters
from tests.rollouts.simulation import DEFAULTS
from tests.support.settings import load_settings

SIDES = "from: old, to: new"
OLD = Model("old", "1", {}, {})


@pytest.fixture
def load(tmp_path):
    def load(rollout, rest="store: state"):
        (path := tmp_path / "gateway.yaml").write_text(f"rollouts: {{shop: {{{rollout}}}}}\n{rest}")
        return load_settings(config_file=str(path))[0]

    return load


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ("from: old", "rollouts.shop.to: Field required"),
        ("from: a, to: {model: a, version: 2}", "give each its version"),
        ("from: {model: a, version: 1}, to: {model: a, version: 1}", "name the new one as to"),
        ("from: old, to: {model: new, weight: 5}", '"weight" is no setting'),
        (f"{SIDES}, form: x", 'did you mean "from"'),
        (f"{SIDES}, steps: [25, 5]", "above the last"),
        (f"{SIDES}, steps: [0, 100]", "rollouts.shop.steps"),
        (f"{SIDES}, steps: []", "rollouts.shop.steps"),
        (f"{SIDES}, shadow: 20", "rollouts.shop.shadow"),
        (f"{SIDES}, compare: {{cosine: 0.9, top: 1}}", "only one of"),
        (f"{SIDES}, compare: {{cosin: 0.9}}", 'did you mean "cosine"'),
        (f"{SIDES}, require: {{agreement: 99}}", "rollouts.shop.require.agreement"),
    ],
)
def test_a_bad_rollout_is_refused(load, rollout, message):
    with pytest.raises(SetupError, match=message):
        load(rollout)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("", "set store"),
        ("store: s\naliases: {shop: old}", "also an alias"),
        ("store: s\naliases: {new: shop}", "name a model"),
    ],
)
def test_a_rollout_must_fit_the_other_settings(load, rest, message):
    with pytest.raises(SetupError, match=message):
        load(SIDES, rest)


def test_the_ways_to_write_one(load):
    rollout = load(f"{SIDES}, compare: off, steps: [5%, '100']").rollouts["shop"]
    assert (rollout.compare, rollout.steps) == ("off", [5, 100])
    with pytest.raises(SetupError, match="restart"):
        without_restart(Settings(), load(SIDES))


@pytest.mark.parametrize(
    ("stage", "unnamed", "named"),
    [
        (None, ["old"], ["old"]),
        (Stage("of another rollout", 100, False, 0), ["old"], ["old"]),
        (Stage(DEFAULTS.key, 25, True, 1), ["old", "new"], ["old"]),
        (Stage(DEFAULTS.key, 100, True, 1), ["new", "old"], ["old"]),
        (Stage(DEFAULTS.key, 100, False, 0), ["new"], ["new"]),
        (Stage(DEFAULTS.key, 0, False, 0), ["old"], ["old"]),
    ],
)
def test_where_requests_may_go_with_and_without_a_version(load, stage, unnamed, named):
    aliases = with_rollouts(load(SIDES), {"shop": stage}).aliases
    assert [each.model for each in by_weight(aliases, "shop")] == unnamed
    assert [each.model for each in by_weight(aliases, "shop", "1")] == named


@pytest.mark.parametrize(
    ("traits", "models", "why"),
    [
        ({}, "{}", ""),
        ({"decoupled": True}, "{}", "the model is a generator"),
        ({"outputs": {"text_output": None}}, "{}", "the model is a generator"),
        ({}, "{new: {retry: false}}", "the model has retry: false"),
        ({"steps": ("mail/1",)}, "{mail: {retry: false}}", "the model has retry: false"),
    ],
)
def test_what_is_not_shadowed(traits, models, why):
    settings = Settings(models=yaml.safe_load(models))
    assert why_not_shadowed(DEFAULTS, settings, [dataclasses.replace(OLD, **traits)]) == why


def test_at_full_load_shadows_get_a_hundredth_of_the_time_over_all_workers():
    allowance, ran = Allowance(), 0
    for tick in range(100_000):
        if allowance.admits(True, 4, now := tick / 1000):
            allowance.running, ran = 1, ran + 0.02
            allowance.end(now, now + 0.02)
    assert 0.2 < ran <= 0.26
    assert allowance.admits(False, 4, now) and not Allowance(MAX_RUNNING).admits(False, 1, now)


def test_a_replica_is_crowded_while_any_other_model_is_busy():
    catalog, crowding, seconds = Catalog(), Crowding(), 0.0
    catalog.change_models({OLD.key: OLD})
    for now, (inside, crowded) in enumerate([(0, False), (0.9, False), (1.5, True), (0, False)], 1):
        seconds += inside
        catalog.change_counters({OLD.key: Counters(compute_ns=int(seconds * 1e9))}, now)
        assert crowding.of(catalog, ()) is crowded and not crowding.of(catalog, [OLD.key])


def test_overload_counts_for_nobody_and_a_stall_counts_once():
    trial = Trial("shop", DEFAULTS, Stage(DEFAULTS.key, 100, True, 1))
    for error in (Overloaded("", reason="deadline"), Unavailable(""), DeadlineExceeded("")):
        trial.add_failure(True, error, 0.0)
    assert not trial.tally
    for error in (ReplicaLost(""), DeadlineExceeded(""), ModelError("")):
        for _ in range(10):
            trial.add_failure(True, error, 1.0)
        trial.add_answer(True)
    assert (trial.tally.new.errors, sum(trial.tally.new.unanswered.values())) == (11, 1)


def test_each_missed_deadline_counts_while_the_other_side_answers():
    trial = Trial("shop", DEFAULTS, Stage(DEFAULTS.key, 50, True, 1))
    for _ in range(10):
        trial.add_failure(True, DeadlineExceeded(""), 1.0)
        trial.add_answer(False)
    assert sum(trial.tally.new.unanswered.values()) == 10
