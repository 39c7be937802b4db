"""A damaged file or variable is read, or refused with a message; nothing else may be raised."""

import json
import os
import pickle
import random
from pathlib import Path

import pytest
import yaml

from gateway.capture.folder import check_folder
from gateway.config.explain import walk_settings
from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import InvalidRequest
from gateway.server.preflight import check_files
from gateway.tenants.keys_file import read_keys_file
from gateway.text import assets
from gateway.text.chat import Chat, Message
from gateway.triton.ensemble_files import read_steps
from tests.support.damage import ROUNDS, SPLINTERS, damage, refusals, rewrite, splice, swap_a_value
from tests.support.settings import load_settings
from tests.support.shared import keys_of
from tests.text.samples import TEMPLATE, write_tokenizer

SECRET = "s3cr3t-s3cr3t"
IN_YAML = [
    *SPLINTERS[:-1],
    *(b"&a ", b"*a", b"&a [*a]", b"&a {b: *a}", b"<<: ", b"{<<: 1}", b"? ", b"- ", b": ", b"\t"),
    *(b"!!binary AA==", b"!!set {a}", b"!!int x", b"!!bool x", b"!!timestamp x", b"!x", b"~"),
    *(b"2026-13-45", b"2026-01-01", b".nan", b".inf", b"0x", b"1:30", b"\n---\n", b"|", b"off"),
    *(b"{[a]: 1}", b"{a: 1}", b"[[a]]", b"[null]", b'"a\\0"', b"\xef\xbb\xbf", b"[" * 2000),
    b"a" * 300,
]
CONFIG = {
    "port": 1,
    "triton": ["a:1"],
    "triton_metadata": {"x-a": SECRET},
    "forward_headers": ["x-b"],
    "limits": {"max_body_bytes": "1MiB"},
    "shm": {"mode": "off", "file_mode": "0660"},
    "health": {"required_models": ["m"]},
    "auth": {"api_keys_file": "keys", "oidc": {"issuer": "https://a.invalid", "audience": "b"}},
    "tenants": {
        "t": {"keys_file": "t.keys", "models": ["m*"], "share": 2, "max_priority": "low"},
        "u": {"claims": {"a.b": "c", "d": 1}},
    },
    "rate_limit_store": f"redis://:{SECRET}@host:1/2",
    "aliases": {"a": [{"model": "m", "version": 1, "weight": "90%"}], "b": "a"},
    "loading": {"on_demand": True, "max_models": 2},
    "models": {
        "m": {"merge": "auto", "probe": {"inputs": {"X": [1, 2], "F": {"file": "keys"}}}},
        "n": {"task": "chat", "tokenizer": "./tokenizer", "chat_template": "chat.jinja"},
    },
}
ROLLOUTS = {
    "store": f"redis://:{SECRET}@host:1/2",
    "scale_to_zero": True,
    "capture": {"dir": "capture", "max_bytes": "2GiB", "keep_ms": 9000},
    "models": {"m": {"capture": 0.5, "split": True, "prompt": "q: ", "truncate": "end"}},
    "rollouts": {
        "m": {
            "from": {"model": "m", "version": 1},
            "to": {"model": "m", "version": 2},
            "shadow": 0.2,
            "steps": [5, "25%", 100],
            "compare": {"cosine": 0.99},
            "require": {"agreement": 0.99, "extra_errors": 0.01, "latency_ratio": 1.5},
        },
        "n": {"from": "a", "to": "b", "steps": "5, 100", "step_ms": 0, "compare": "off"},
    },
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
        monkeypatch.delenv(name)
    # A damaged folder's name is taken for a name on the hub, which must not be asked.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # A damaged capture.dir may lie anywhere, and the check makes it.
    monkeypatch.setattr(
        "gateway.server.preflight.check_folder",
        lambda path: Path(os.path.normpath(path)).is_relative_to(tmp_path) and check_folder(path),
    )
    (tmp_path / "keys").write_text(f"{SECRET}\n")
    (tmp_path / "t.keys").write_text("other\n")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    write_tokenizer(tmp_path / "tokenizer", chat_template=[{"name": "default", "template": "a"}])
    return tmp_path


def start_with(path=None):
    """What a gateway does with its settings, up to handing them to a worker."""
    settings, _ = load_settings(None, path)
    check_files(settings)
    keys_of(pickle.loads(pickle.dumps(settings)))
    Settings.model_validate(json.loads(json.dumps(settings.model_dump(by_alias=True), default=str)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "splinters", "rounds"),
    [
        pytest.param(CONFIG, IN_YAML, ROUNDS // 10, id="general"),
        # Deep nesting takes most of the time, and is the same for any setting.
        pytest.param(ROLLOUTS, [s for s in IN_YAML if len(s) < 999], ROUNDS // 20, id="rollouts"),
    ],
)
def test_damaged_config_files(folder, config, splinters, rounds):
    def read(content):
        rewrite(folder / "gateway.yaml", content)
        start_with(str(folder / "gateway.yaml"))

    def damaged():
        if rng.random() < 0.5:
            return splice(valid, rng, splinters)
        return swap_a_value(json.loads(json.dumps(config)), rng, splinters)

    rng, valid = random.Random(0), yaml.safe_dump(config).encode()
    read(valid)
    assert 0.5 < refusals(read, (damaged() for _ in range(rounds)), secret=SECRET) < 1


@pytest.mark.parametrize("name", ["scale_to_zero", "port", "triton", "stor", "log"])
def test_a_stores_password_under_another_setting_is_not_shown(folder, name):
    (folder / "gateway.yaml").write_text(f"{name}: {ROLLOUTS['store']}")
    assert refusals(start_with, [str(folder / "gateway.yaml")], secret=SECRET) == 1


def test_damaged_variables(folder, monkeypatch):
    def read(variables):
        with monkeypatch.context() as patch:
            for name, value in variables:
                patch.setenv(name, os.fsdecode(value.replace(b"\0", b"")))
            start_with()

    def variable():
        path = rng.choice(paths)[: rng.choice([1, 2, 9, 9])]
        whole = json.dumps((ROLLOUTS | CONFIG).get(path[0], "1")).encode()
        value = rng.choice([damage(whole, rng), rng.choice(IN_YAML), b"1"])
        return "__".join(["GATEWAY_" + path[0], *path[1:]]).upper(), value

    monkeypatch.chdir(folder)
    rng, paths = random.Random(0), [name.split(".") for name, _ in walk_settings()]
    sets = ([variable() for _ in range(rng.randint(1, 2))] for _ in range(ROUNDS // 10))
    assert 0.5 < refusals(read, sets, secret=SECRET) < 1


def test_damaged_keys_files(folder):
    rng, valid = random.Random(0), f"# a comment\r\n{SECRET}\n\n  second \n".encode()
    with_errors = 0
    for _ in range(ROUNDS):
        rewrite(folder / "keys", splice(valid, rng, [b" #", b"\n", b"\xef\xbb\xbf", b"\0"]))
        found = read_keys_file("auth.api_keys_file", "t", folder / "keys")
        assert found.lines or found.errors
        assert SECRET not in "".join(found.errors)
        with_errors += bool(found.errors)
    assert 0 < with_errors < ROUNDS


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_damaged_files_of_a_tokenizer(folder, name):
    def read(content):
        rewrite(file, content)
        loaded = assets.load("m", TextOfModel(tokenizer=str(file.parent)))
        try:
            loaded.template and loaded.template.render(Chat([Message("user", ["a"])]), 100)
        except InvalidRequest as error:
            error.body("id")

    file = Path(folder, "tokenizer", name)
    valid = file.read_bytes() if file.exists() else TEMPLATE.encode()
    rng, splinters = random.Random(name), [*SPLINTERS, b"{% break %}", b"|x", b"(" * 2000]
    read(valid)
    assert 0.2 < refusals(read, (damage(valid, rng, splinters) for _ in range(ROUNDS // 10))) < 1


def test_damaged_configs_of_an_ensemble(folder):
    valid = b'ensemble_scheduling { step [{model_name: "a"}, {model_name: "m" model_version: 1}] }'
    (folder / "m").mkdir()
    rng, splinters = random.Random(0), [*SPLINTERS, b"{", b"}", b"x {" * 2000, b"a" * 300]
    found = set()
    for _ in range(ROUNDS // 10):
        rewrite(folder / "m/config.pbtxt", splice(valid, rng, splinters))
        found.add(frozenset(read_steps(str(folder), "m")))
    assert {frozenset(), frozenset("a")} < found
