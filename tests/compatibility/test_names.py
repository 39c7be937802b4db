"""The source has no public name that the record lacks. test_features.py sees to the replies."""

import argparse
import ast
import re
from pathlib import Path

import pytest

import gateway
import gateway.app  # so that every error's class exists
from gateway.cli import _parser
from gateway.errors import GatewayError
from gateway.health.state import State as Health
from gateway.loading.events import Why
from gateway.rollouts.judge import Cause
from gateway.rollouts.standing import State
from tests.compatibility.record import read

RELEASED = read("names")
PACKAGE = Path(gateway.__file__).parent
WORDS = {
    "rollout states": State,
    "rollback causes": Cause,
    "reasons to load or unload": Why,
    "health states": Health,
}


@pytest.fixture(scope="module")
def sources():
    return [path.read_text() for path in PACKAGE.rglob("*.py")]


def test_every_flag_of_every_command():
    [commands] = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    lines = [line.partition(" -- ")[0].split() for line in read("commands")]
    for name, command in commands.choices.items():
        flags = {flag for action in command._actions for flag in action.option_strings}
        recorded = {word for line in lines if line[0] == name for word in line}
        assert flags - {"-h", "--help"} <= recorded, name


def test_every_error():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    own = [kind for kind in family(GatewayError) if kind.__module__.startswith("gateway.")]
    found = {(kind.code, kind.status, kind.grpc_status) for kind in own}
    assert found == set(map(tuple, RELEASED["errors"]))


def test_every_header(sources):
    found = {name for text in sources for name in re.findall(r'"(x-[a-z-]+)[":]', text.lower())}
    assert found == set(RELEASED["headers"])


def test_every_log_field_that_is_passed_by_name(sources):
    trees = (ast.parse(text) for text in sources if "telemetry.logs import fields" in text)
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    ours = [call for call in calls if getattr(call.func, "id", "") in ("fields", "log_fields")]
    found = {keyword.arg for call in ours for keyword in call.keywords if keyword.arg}
    assert "replica" in found and found <= set(RELEASED["log fields"])


def test_every_alert():
    rules = (PACKAGE.parent / "deploy/prometheus/alerts.yml").read_text()
    assert set(re.findall(r"alert: (\w+)", rules)) == set(RELEASED["alerts"])


@pytest.mark.parametrize("name", RELEASED["words"])
def test_every_word(name):
    assert set(WORDS[name]) == set(RELEASED["words"][name])
