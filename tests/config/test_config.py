import json
import re
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel

from gateway.config.explain import walk_settings
from gateway.config.settings import Settings
from gateway.errors import SetupError


def test_flags_beat_variables_beat_the_file(load):
    text = "port: 1\nworkers: 2\nshm: {mode: required, min_bytes: 1MiB}"
    settings, _ = load(text, {"port": "3"}, PORT="2", WORKERS="4", SHM__MODE=" OFF ")
    assert (settings.port, settings.workers) == (3, 4)
    assert (settings.shm.mode, settings.shm.min_bytes) == ("off", 2**20)


@pytest.mark.parametrize("value", ["a:1,[::1]:2", " A:1, [::1]:2 ", '["a:1", "[::1]:2"]'])
def test_a_variable_can_hold_a_list(load, value):
    assert load(TRITON=value)[0].triton == ["a:1", "[::1]:2"]


def test_a_variable_can_name_a_model_that_it_cannot_spell(load):
    text = "models: {My-Net: {timeout_ms: 5}}"
    settings, _ = load(text, MODELS__MY_NET__MAX_INFLIGHT="2", MODELS__RES_NET__RETRY="false")
    assert settings.for_model("My-Net").timeout_ms == 5
    assert settings.for_model("My-Net").max_inflight == 2
    assert not settings.for_model("Res.Net").retry


def test_unknown_variables_warn_and_those_of_kubernetes_do_nothing(load):
    link = "tcp://10.0.0.1:8080"
    settings, warnings = load(
        PORT=link, PORT_8080_TCP=link, SERVICE_HOST="10.0.0.1", SERVICE_PORT="80", SHM__MOED="off"
    )
    assert settings == Settings()
    assert len(warnings) == 1 and 'did you mean "mode"' in warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(load, encoding, tmp_path):
    text = (
        "triton: Box \r\nshm:\r\n  mode: off\r\n  file_mode: 0660\r\nhealth:\r\n"
        "models:\r\n  1: {probe: off}\r\nauth:\r\n  api_keys_file: keys.txt\r\n"
    )
    settings, _ = load(text.encode(encoding))
    assert settings.triton == ["box:8001"]
    assert (settings.shm.mode, settings.shm.file_mode) == ("off", 0o660)
    assert settings.for_model("1").probe == "off"
    assert settings.auth.api_keys_file == tmp_path / "keys.txt"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("timeout: 5", 'did you mean "timeout_ms"'),
        ("Port: 5", 'did you mean "port"'),
        ("models: {a: {max_inflght: 5}}", 'models.a.max_inflght: "max_inflght" is no setting; did'),
        ("models: {a: {probe: {input: {}}}}", 'did you mean "inputs"'),
        ("max_inflight: 5", "did you mean models.NAME.max_inflight"),
        ("timeout_ms: 5s", 'timeout_ms = "5s"'),
        ("workers: yes", "expected a number"),
        ("shm: {mode: on}", "'auto', 'off' or 'required'"),
        ("shm: off", "expected a section"),
        ("shm: &a {mode: *a}", "line 1: not valid YAML"),
        ("host: 2026-13-45", "line 1: not valid YAML: this is no timestamp; put it in quotes"),
        ('auth: {api_keys_file: "C:\\0keys"}', "cannot hold a NUL"),
        ("triton: [http://a:8000]", "HOST:PORT"),
        ("tls: {cert_file: a}", "both cert_file and key_file"),
        ("port: 1\nport: 2", "line 2"),
        ("shm:\n\tmode: off", "line 2"),
        ("metrics: {port: 8080}", "must differ from port"),
        ("port:\xa01\nworkers: 2", "no-break space in line 1"),
        ("port:1", "a space after"),
    ],
)
def test_a_bad_file_stops_the_start_with_one_line(load, text, phrase):
    with pytest.raises(SetupError) as refusal:
        load(text)
    assert phrase in str(refusal.value) and "\n" not in str(refusal.value)


def test_only_a_probes_files_are_anchored_to_the_config_file(load, tmp_path):
    text = "models: {a: {probe: {inputs: {X: {file: b}, file: c}, parameters: {file: d}}}}"
    probe = load(text)[0].for_model("a").probe
    assert probe.inputs == {"X": {"file": str(tmp_path / "b")}, "file": "c"}
    assert probe.parameters == {"file": "d"}


@pytest.mark.parametrize("value", ["0123", "no", "1e3", "null", "a b"])
def test_triton_metadata_arrives_as_it_was_typed(load, value):
    from_file, _ = load(f"triton_metadata:\n  Some_File: {value}\n")
    assert from_file.triton_metadata == {"some_file": value}
    assert "some_file" not in repr(from_file)
    overridden, _ = load("triton_metadata: {A-B: old, c: d}", TRITON_METADATA__A_B=value)
    assert overridden.triton_metadata == {"a-b": value, "c": "d"}


@pytest.mark.parametrize(
    "text",
    ["hush", "[hush]", "{a: [hush]}", "{a: hüsh}", "{a=hush}", "{a: hush, A: hush}", "{a: }"],
)
def test_a_bad_triton_metadata_is_refused_without_showing_it(load, text):
    with pytest.raises(SetupError, match="bad setting triton_metadata") as error:
        load(f"triton_metadata: {text}")
    assert not re.search("h.sh", str(error.value))


@pytest.mark.parametrize("name", ["x-.*", "Priority", "sequence_id", "triton_x", "a:b"])
def test_a_header_that_cannot_be_forwarded_is_refused(load, name):
    with pytest.raises(SetupError, match=f"forward_headers.*{re.escape(name)}"):
        load(f"forward_headers: [x-tenant, '{name}']")


def test_settings_reach_a_worker_unchanged(load):
    text = "models: {a: {probe: {inputs: {X: [.nan, 1], Y: {file: b}}}}}\ntimeout_ms: 7"
    settings, _ = load(text, HEALTH__REQUIRED_MODELS="a, b")
    sent = json.dumps(settings.model_dump(), default=str)
    assert repr(Settings.model_validate(json.loads(sent))) == repr(settings)


def test_the_docs_give_every_setting_with_its_default():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    rows = dict(re.findall(r"^\| `([a-z][\w.]+)` \| (.*?) \|", page, re.MULTILINE))
    defaults = dict(walk_settings())
    assert rows.keys() == defaults.keys()
    for name, cell in rows.items():
        if name.startswith("auth.oidc."):  # that section is valid only as a whole
            continue
        *sections, key = name.split(".")
        value = None if cell == "none" else yaml.safe_load(cell.strip("`"))
        tree = {key: value}
        for section in reversed(sections):
            tree = {section: tree}
        if sections == ["tenants", "NAME"]:  # only this tenant needs no keys file
            tree, name = {"tenants": {"default": {key: value}}}, name.replace("NAME", "default")
        if sections[:1] == ["rollouts"]:  # it needs a store, and its two models
            if key == "model":
                continue
            for side in ("from", "to"):
                tree["rollouts"]["NAME"].setdefault(side, {})["model"] = side
            tree["store"] = "store"
        found = Settings.model_validate(tree)
        for part in name.replace(".from.", ".from_.").split("."):
            found = getattr(found, part) if isinstance(found, BaseModel) else found[part]
        assert found == defaults[name.replace(".default.", ".NAME.")], name
