import os
from pathlib import Path

import pytest
from pydantic import BaseModel

from gateway.config.explain import walk_settings
from tests.compatibility.record import FOLDER, assert_holds, read
from tests.support.settings import load_settings

RELEASED = read("settings")
FILES = {"gateway.yaml": RELEASED["settings"], "optional.yaml": RELEASED["optional"]}
SETTINGS = RELEASED["settings"] | RELEASED["optional"]
CONFIG = str(FOLDER / "gateway.yaml")


@pytest.fixture
def load(monkeypatch):
    """Loads the settings under these variables, and gives a way to look one up."""
    for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
        monkeypatch.delenv(name)

    def load(**variables):
        for name, text in variables.items():
            monkeypatch.setenv(name, text.replace("FOLDER", str(FOLDER)))
        settings, _ = load_settings()
        return lambda name, model="detector": look_up(settings, name, model)

    return load


def look_up(value, name, model):
    for key in name.split("."):
        value = value[model] if key == "NAME" else getattr(value, key + "_" * (key == "from"))
    return portable(value)


def portable(value):
    if isinstance(value, list):
        return [portable(dict(item) if isinstance(item, BaseModel) else item) for item in value]
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    return str(value).replace(str(FOLDER), "FOLDER") if isinstance(value, str | Path) else value


def variable(name):
    return "GATEWAY_" + name.replace("NAME", "detector").replace(".", "__").upper()


def test_defaults(load):
    declared, loaded = dict(walk_settings()), load()
    released = {name: default for name, (default, _, _) in SETTINGS.items()}
    assert declared == released  # so a new setting must be added to the record
    general = {name: default for name, default in released.items() if "NAME" not in name}
    general = {name: default for name, default in general.items() if "oidc." not in name}
    assert {name: loaded(name) for name in general} == general


@pytest.mark.parametrize("source", ["file", "variables"])
@pytest.mark.parametrize("file", FILES)
def test_every_setting_is_read(load, source, file):
    variables = {variable(name): text for name, (_, _, text) in FILES[file].items() if text}
    loaded = load(GATEWAY_CONFIG=str(FOLDER / file)) if source == "file" else load(**variables)
    released = {name: value for name, (_, value, _) in FILES[file].items()}
    assert_holds({name: loaded(name) for name in released}, released)


@pytest.mark.parametrize("name", RELEASED["words"])
def test_words(load, name):
    for word in RELEASED["words"][name]:
        assert load(**{variable(name): word})(name) == word


def test_variables_beat_the_file_and_spell_a_models_name_their_own_way(load):
    variables = {"GATEWAY_PORT": "9092", "GATEWAY_MODELS__MY_MODEL_V2__MAX_INFLIGHT": "2"}
    loaded = load(GATEWAY_CONFIG=CONFIG, **variables)
    assert (loaded("port"), loaded("workers")) == (9092, 3)
    assert loaded("models.NAME.max_inflight", "My-Model.v2") == 2
    assert loaded("models.NAME.probe", "My-Model.v2") == "off"


def test_ignored_variables(load):
    assert load(**RELEASED["ignored_variables"])("port") == 8080
