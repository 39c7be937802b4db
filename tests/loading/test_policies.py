"""The rules of loading and healing, with no Triton."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.settings import Settings
from gateway.health.evidence import Evidence
from gateway.health.healing import Healing
from gateway.health.state import Cause, ModelHealth
from gateway.loading.eviction import Loaded, can_ever_fit, is_hasty, make_room, surplus
from gateway.loading.ledger import Ledger
from gateway.loading.published import Entries
from gateway.runtime.board import Board
from gateway.supervisor.supervisor import control_flags

EXPLICIT = "--model-control-mode=explicit"
NO_HTTP = "--http-restricted-api=model-repository"
ADMIN = {"tenants": {"ops": {"admin": True, "keys_file": "ops.keys"}}}
ON_DEMAND = {"loading": {"on_demand": True}}


def names(found):
    return [each.name for each in found]


def test_the_least_recently_used_that_may_leave_makes_room():
    loaded = [Loaded("kept", 1, kept=True), Loaded("busy", 2, busy=True), Loaded("b", 4)]
    loaded.append(Loaded("a", 3))
    assert make_room(loaded, {"new"}, 5) == []
    assert names(make_room(loaded, {"new"}, 4)) == ["a"]
    assert names(make_room(loaded, {"new", "a"}, 4)) == ["b"]
    assert make_room(loaded, {"new"}, 2) is None
    assert can_ever_fit(loaded, {"new"}, 2) and not can_ever_fit(loaded, {"new"}, 1)


@pytest.mark.parametrize(
    ("leaving", "other", "hasty"),
    [
        ({"shared": True}, {"busy": True}, True),
        ({}, {"busy": True}, False),
        ({"shared": True}, {}, False),
        ({"shared": True}, {"busy": True, "shared": True}, False),
        ({"shared": True}, {"busy": True, "kept": True}, False),
    ],
)
def test_a_load_waits_only_where_that_may_spare_a_shared_model(leaving, other, hasty):
    loaded = [Loaded("leaving", 2, **leaving), Loaded("other", 1, **other)]
    assert is_hasty(loaded[:1], loaded, {"new"}) is hasty


def test_a_load_does_not_wait_for_a_busy_step_that_could_never_leave():
    shared, step = Loaded("shared", 2, shared=True), Loaded("step", 1, busy=True)
    assert not is_hasty([shared], [shared, step], {"new", "step"})
    for kept in (False, True):
        whole = Loaded("whole", 1, busy=True, kept=kept, steps=["step"])
        assert is_hasty([shared], [shared, step, whole], {"new"}) is not kept


def test_a_step_leaves_only_after_its_ensembles():
    loaded = [Loaded("step", 0), Loaded("x", 5), Loaded("whole", 9, steps=["step"])]
    assert names(make_room(loaded, {"new"}, 1)) == ["x", "whole", "step"]
    assert [(each.name, idle) for each, idle in surplus(loaded, set(), None, 6)] == [("x", True)]
    assert [(each.name, idle) for each, idle in surplus(loaded, set(), 2, 0)] == [("x", False)]


@given(
    st.lists(st.tuples(st.floats(0, 9), st.booleans(), st.booleans(), st.booleans()), max_size=8),
    st.integers(1, 8),
)
def test_what_leaves_is_enough_and_breaks_nothing(traits, limit):
    loaded = [
        Loaded(str(n), used_at, busy, kept, [str(n + 1)] * is_ensemble)
        for n, (used_at, busy, kept, is_ensemble) in enumerate(traits)
    ]
    if (leaving := make_room(loaded, {"new"}, limit)) is not None:
        staying = [each for each in loaded if each not in leaving]
        assert len(staying) == min(len(loaded), limit - 1)
        assert not any(each.busy or each.kept for each in leaving)
        assert not {step for each in staying for step in each.steps}.intersection(names(leaving))


def test_the_backoff_doubles_to_a_minute_and_ends_with_a_success():
    entries, waits = Entries(), []
    for _ in range(7):
        entries.record_load("m", "a", "no weights", 100)
        waits.append(entries.backoff("m", "a", 100)[0])
    assert waits == [2, 4, 8, 16, 32, 60, 60]
    assert not entries.backoff("m", "b", 100) and not entries.backoff("m", "a", 160)
    entries.record_load("m", "a", "", 101)
    assert not entries.failures


def test_a_load_that_died_with_its_coordinator_leaves_its_model_missed():
    first = Ledger(board := Board())
    with first.reservation("a", "m"), first.reservation("b", "n"):
        first.note("a", ["m"], False, as_of=5)
        assert (first.current.being_loaded("a"), first.current.being_loaded()) == (["m"], [*"mn"])
        second = Ledger(board.copy())
    assert not first.current.loading and not second.current.loading
    assert first.held["a"]["m"] == (False, 5) and second.held["a"]["m"] == (True, 0)


def test_the_ledger_forgets_replicas_that_have_left():
    ledger = Ledger(Board())
    for address in "ab":
        ledger.note(address, ["m"], True, as_of=1)
        with ledger.edit() as entries:
            entries.record_load(address, address, "no weights", 1)
    ledger.forget_replicas(but="b")
    assert [*ledger.held] == [*ledger.current.failures] == ["b"]


def model(state, **more):
    return {"m/1": ModelHealth("m", "1", Evidence(0, **more), state, Cause.STALLED)}


def reloaded(healing, now, succeeded=True):
    if began := healing.begin(model("hung")["m/1"], now):
        assert healing.busy and not list(healing.in_vain({}, now))
        healing.end("m", succeeded, now)
    return began


def test_triton_restarts_if_the_reload_fails_or_the_model_is_down_again():
    healing = Healing()
    assert reloaded(healing, 0, succeeded=False) and list(healing.in_vain({}, 1))
    healing = Healing()
    assert reloaded(healing, 0) and not list(healing.in_vain(model("unverified"), 1))
    assert not list(healing.in_vain(model("hung", last_deadline=30), 20))
    assert list(healing.in_vain(model("hung"), 31)) and not reloaded(healing, 31)


def test_a_cured_model_is_reloaded_again_but_not_for_ever():
    healing, began = Healing(), []
    for now in (0, 100, 200, 300, 900):
        began.append(reloaded(healing, now))
        assert not list(healing.in_vain(model("healthy", serves=True), now + 1))
    assert began == [True, True, True, False, True]


@pytest.mark.parametrize(
    ("settings", "given_flags", "added"),
    [
        ({}, [], [EXPLICIT, "--load-model=*", NO_HTTP]),
        ({}, ["--http-restricted-api=health:a=b"], [EXPLICIT, "--load-model=*", NO_HTTP]),
        ({}, ["--http-restricted-api", "model-repository:a=b"], [EXPLICIT, "--load-model=*"]),
        ({}, ["--http-port=8000"], []),
        ({}, ["--model-control-mode=none"], []),
        ({}, [EXPLICIT, "--load-model=a"], [NO_HTTP]),
        ({}, [EXPLICIT, "--http-port=8000"], []),
        ({}, ["--grpc-address=0.0.0.0"], []),
        ({}, ["--http-address", "10.0.0.2"], []),
        (ADMIN, [], [EXPLICIT, "--load-model=*", NO_HTTP]),
        (ADMIN, ["--load-model=a"], [EXPLICIT, NO_HTTP]),
        (ADMIN, ["--http-port=8000"], [EXPLICIT, "--load-model=*"]),
        (ADMIN | ON_DEMAND, [], [EXPLICIT, NO_HTTP]),
        (ON_DEMAND, ["--model-control-mode", "poll"], []),
    ],
)
def test_a_supervised_triton_gets_model_control_where_it_is_needed(settings, given_flags, added):
    flags = control_flags(Settings(**settings), given_flags)
    assert [flag.partition(":")[0] for flag in flags] == added
