"""Config files of each release. Beside each is what that release's own code read from it."""

import json
from pathlib import Path

import pytest

from gateway.config.sources import load_settings

FILES = sorted(Path(__file__).parent.glob("stored/config-*/*.yaml"))


def test_each_release_has_a_file():
    assert {file.parent.name for file in FILES} == {"config-02ce806", "config-121b8e2"}


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_config_file_means_what_it_meant(file):
    settings, warnings = load_settings(config_file=str(file))
    read = settings.model_dump_json(exclude_unset=True).replace(str(file.parent), "FOLDER")
    assert json.loads(read) == json.loads(file.with_suffix(".read.json").read_text())
    assert not warnings
