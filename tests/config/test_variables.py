"""Which name a variable means. tests/safety has the same on a live gateway."""

import json
import textwrap

import pytest

from gateway.config.settings import Settings
from gateway.config.variables import fitted
from gateway.errors import SetupError


def in_a_worker(settings):
    return Settings.model_validate(json.loads(json.dumps(settings.model_dump(), default=str)))


def test_a_variable_follows_the_names_that_triton_has(load):
    settings = in_a_worker(load(MODELS__A_B__RETRY="false", **{"MODELS__A-B__CANCEL": "false"})[0])
    for names, without_retry, without_cancel in [
        (["A-b"], ["A-b"], ["A-b"]),
        (["A-b", "a_b"], [], ["A-b"]),
        (["a_b", "c"], ["a_b"], []),
        (["A-b", "a-b"], [], []),
    ]:
        settings = fitted(settings, names)
        assert [name for name in names if not settings.for_model(name).retry] == without_retry
        assert [name for name in names if not settings.for_model(name).cancel] == without_cancel
        assert fitted(settings, names) is settings


def test_the_files_entry_returns_when_its_variable_fits_a_second_name(load):
    text = "models: {a-b: {timeout_ms: 1e3, retry: false, max_inflight: TBD}}"
    settings, _ = load(text, MODELS__A_B__TIMEOUT_MS="5", MODELS__A_B__MAX_INFLIGHT="2")
    own = settings.for_model("a-b")
    assert (own.timeout_ms, own.retry, own.max_inflight) == (5, False, 2)
    own = fitted(in_a_worker(settings), ["a-b", "a_b"]).for_model("a-b")
    assert (own.timeout_ms, own.retry, own.max_inflight) == (1000, False, None)


def test_a_name_in_json_is_exact(load):
    given = '{"a_b": {"retry": false}, "C.d": {"retry": false, "cancel": false}}'
    settings, _ = load("models: {a-b: {cancel: false}}", MODELS__C_D__CANCEL="true", MODELS=given)
    found = {name: (own.retry, own.cancel) for name, own in settings.models.items()}
    assert found == {"a-b": (True, False), "a_b": (False, True), "C.d": (False, True)}


@pytest.mark.parametrize(
    ("text", "variable"),
    [
        ("models: {a_b: {retry: false}, A-b: {cancel: false}}", "MODELS__A_B__TIMEOUT_MS"),
        ("{models: {a_b: {retry: false}}, aliases: {A-b: m}}", "MODELS__A_B__TIMEOUT_MS"),
        ("aliases: {x: [a_b, A-b]}", "MODELS__A_B__TIMEOUT_MS"),
        ("aliases: {a_b: m, A-b: n}", "ALIASES__A_B"),
        ("tenants: {a_b: {keys_file: a}, A-b: {keys_file: b}}", "TENANTS__A_B__SHARE"),
        ("models: {m: {probe: {inputs: {a_b: 1, A-b: 2}}}}", "MODELS__M__PROBE__INPUTS__A_B"),
    ],
)
def test_a_variable_that_fits_two_names_in_the_file_applies_to_neither(load, text, variable):
    without, _ = load(text)
    settings, (warning,) = load(text, **{variable: "7"})
    assert f'"GATEWAY_{variable}": it fits "A-b" and "a_b"' in warning
    for part in "models", "aliases", "tenants":
        assert getattr(fitted(settings, ["a_b"]), part) == getattr(without, part)


def test_a_variable_that_fits_one_name_in_the_file_applies_to_it(load):
    text = "{aliases: {A-b: m}, tenants: {A.b: {keys_file: a}}}"
    variables = {"ALIASES__A_B": "n", "TENANTS__A_B__SHARE": "2", "MODELS__A_B__TIMEOUT_MS": "3"}
    settings, warnings = load(text, **variables)
    assert (settings.aliases["A-b"][0].model, settings.tenants["A.b"].share) == ("n", 2)
    assert settings.for_model("A-b").timeout_ms == 3 and not warnings


def test_what_is_kept_of_the_variables_is_no_setting(load):
    with pytest.raises(SetupError, match="is no setting"):
        load("from_variables: {variables: [], in_file: {}, fits: {}}")
    assert "is no setting" in load(FROM_VARIABLES="{}")[1][0]


def test_retry_false_on_an_alias_or_a_rollout_holds_for_all_that_it_leads_to(load):
    text = """
        aliases: {pay: [inner, {model: a}], inner: b, free: [a, c], Bill-Me: d}
        store: kept
        rollouts: {next: {from: e, to: f}}
        models: {pay: {retry: false}, next: {retry: false}}
    """
    settings, _ = load(textwrap.dedent(text), MODELS__BILL_ME__RETRY="false")
    assert [name for name in "abcdef" if settings.allows_retry([name])] == ["c"]
    assert settings.model_copy(update={"aliases": {}}).allows_retry(["a", "b"])
