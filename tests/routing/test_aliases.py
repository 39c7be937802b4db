from collections import Counter

import pytest

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.health.cover import Cover
from gateway.health.evidence import Evidence
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import ModelHealth
from gateway.routing.aliases import Choice, by_weight, ranked
from tests.support.settings import load_settings

KEYS = [b"user-%d" % n for n in range(4000)]


def parsed(**aliases):
    return Settings(aliases=aliases).aliases


def weights(**given):
    return [{"model": name, "weight": weight} for name, weight in given.items()]


def firsts(aliases, skip=""):
    return [next(c.model for c in ranked(aliases, "x", "", k) if c.model != skip) for k in KEYS]


def shares(names):
    return {name: count / len(names) for name, count in Counter(names).items()}


def test_keys_and_requests_without_one_spread_by_weight():
    aliases = parsed(x=weights(a=70, b=20, c=10, off=0))
    wanted = pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1}, abs=0.04)
    assert shares(firsts(aliases)) == wanted
    assert shares([next(ranked(aliases, "x")).model for _ in range(20_000)]) == wanted
    assert shares(firsts(aliases, "a")) == pytest.approx({"b": 2 / 3, "c": 1 / 3}, abs=0.03)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (weights(a=90, b=10), weights(a=50, b=50)),
        (weights(a=90, b=10), weights(b=20, a=80)),
        (weights(a=5, b=1, c=3), weights(a=5, b=4, c=3)),
        (weights(a=5, c=3), weights(b=1, a=5, c=3)),
    ],
)
def test_callers_move_only_towards_the_target_that_gains(before, after):
    pairs = zip(firsts(parsed(x=before)), firsts(parsed(x=after)), strict=True)
    assert {new for old, new in pairs if old != new} == {"b"}


def test_an_alias_may_lead_to_another():
    aliases = parsed(x=weights(inner=1, c=1), inner=weights(a=3, b=1))
    assert shares(firsts(aliases)) == pytest.approx({"a": 0.375, "b": 0.125, "c": 0.5}, abs=0.03)


def test_a_named_version_leads_to_the_model_that_has_it():
    old, new = {"model": "a", "version": 1, "weight": 1}, {"model": "b", "version": 7, "weight": 0}
    aliases = parsed(x=[old, new], a=[old])
    assert by_weight(aliases, "x") == [Choice("a", "1")]
    assert by_weight(aliases, "x", "7")[0] == Choice("b", "7")
    assert by_weight(aliases, "a", "3") == [Choice("a", "3")]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "gateway.yaml").write_text(f"aliases: {text}")
        return load_settings(None, str(tmp_path / "gateway.yaml"))[0].aliases

    return load


def test_the_ways_to_write_a_target(load, monkeypatch):
    monkeypatch.setenv("GATEWAY_ALIASES__E", "m")
    found = load("{a: m, b: [m], c: {model: m}, d: [{model: ' m ', version: '02', weight: 9%}]}")
    assert found["a"] == found["b"] == found["c"] == found["e"]
    assert found["d"][0].model_dump() == {"model": "m", "version": "2", "weight": 9}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("{a: b, b: c, c: [m, a]}", "a -> b -> c -> a is a circle"),
        ("{a: []}", "aliases.a.*a weight above 0"),
        ("{a: [{model: m, weight: 0}]}", "a weight above 0"),
        ("{a: [{model: m, weight: -1}]}", "aliases.a.weight"),
        ("{a: [{model: m, weight: .nan}]}", "aliases.a.weight"),
        ("{a: [{model: m, wieght: 1}]}", 'did you mean "weight"'),
        ("{a: [{version: 1}]}", "aliases.a.model"),
        ("{a: [{model: m, version: v2}]}", "the number of its folder"),
        ("{a: [m, {model: m}]}", "listed twice"),
        ("{a: [m, {model: n, weight: 10}]}", "give every target a weight"),
        (str({f"a{n}": f"a{n + 1}" for n in range(9)}), "over 8 aliases"),
    ],
)
def test_a_bad_alias_is_refused(load, text, phrase):
    with pytest.raises(SetupError, match=phrase):
        load(text)


def snapshot_of(**states):
    """Each keyword is a model's name and version, such as m1."""
    found = [ModelHealth(key[:-1], key[-1], Evidence(0), state) for key, state in states.items()]
    replica = ReplicaHealth(True, models={f"{each.name}/{each.version}": each for each in found})
    return HealthSnapshot(replicas={"a": replica})


CANARY = [{"model": "m", "version": 1, "weight": 9}, {"model": "m", "version": 2, "weight": 1}]


@pytest.mark.parametrize(
    ("aliases", "states", "required", "ready"),
    [
        ({}, {"m1": "healthy", "m2": "hung"}, "all", False),
        ({"m": CANARY}, {"m1": "healthy", "m2": "hung"}, "all", True),
        ({"m": CANARY}, {"m1": "healthy", "m2": "hung"}, "any", True),
        ({"x": CANARY}, {"m1": "healthy", "m2": "hung"}, ["m", "x"], True),
        ({"x": CANARY[:1]}, {"m1": "healthy", "m2": "hung"}, "all", True),
        ({"x": CANARY[:1]}, {"m1": "hung", "m2": "healthy"}, "all", False),
        ({"m": CANARY}, {"m1": "failed", "m2": "hung"}, "all", False),
        ({"m": CANARY}, {"m1": "healthy", "n1": "hung"}, "all", False),
        ({"x": ["m", "n"]}, {"m1": "healthy", "n1": "hung"}, "all", True),
        ({"x": weights(m=0, n=1)}, {"m1": "healthy", "n1": "hung"}, "all", False),
        ({"x": "gone"}, {"m1": "healthy"}, ["x"], False),
    ],
)
def test_the_gateway_is_ready_while_an_alias_has_a_healthy_target(aliases, states, required, ready):
    assert (not snapshot_of(**states).why_not_ready(required, parsed(**aliases))) == ready


def test_a_target_that_could_be_loaded_counts_as_healthy():
    snapshot, aliases = snapshot_of(n1="hung"), parsed(x=["m", "n"])
    assert not snapshot.why_not_ready("all", aliases, {"m", "n"}, on_demand=True)
    assert snapshot.why_not_ready("all", aliases, {"n"}, on_demand=True)


def test_the_steps_of_a_bad_canary_are_covered_too():
    snapshot = snapshot_of(old1="healthy", new1="hung", step1="hung", other1="hung")
    models = snapshot.replicas["a"].models
    models["new/1"].evidence.steps = ["step/1"]
    cover = Cover(parsed(x=["old", "new"]), models.values())
    assert {key for key, health in models.items() if cover.covers(health)} == {"new/1", "step/1"}
