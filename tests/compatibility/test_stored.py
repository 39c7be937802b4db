"""What users stored with a release. Beside a config file is what that release read from it."""

import json
from pathlib import Path

import pytest
import yaml

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.loading.peers import Row
from gateway.tenants.keys_file import check_keys_files, read_keys_file
from tests.support.settings import load_settings
from tests.tenants.teams import tenant_of

STORED = Path(__file__).parent / "stored"
FILES = sorted(STORED.glob("config-*/*.yaml"))
KEYS = yaml.safe_load((STORED / "keys.yaml").read_bytes())


def test_each_release_has_a_file():
    assert {file.parent.name for file in FILES} == {"config-02ce806", "config-121b8e2"}


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_config_file_means_what_it_meant(file):
    settings, warnings = load_settings(config_file=str(file))
    read = settings.model_dump_json(exclude_unset=True).replace(str(file.parent), "FOLDER")
    assert json.loads(read) == json.loads(file.with_suffix(".read.json").read_text())
    assert not warnings


@pytest.mark.parametrize("tenant", ["default", "search"])
@pytest.mark.parametrize("form", KEYS)
def test_a_keys_file_admits_whom_it_admitted(tmp_path, form, tenant):
    (path := tmp_path / "keys").write_bytes(KEYS[form]["file"].encode())
    settings = Settings(auth={"api_keys_file": path})
    if tenant != "default":
        settings = Settings(tenants={tenant: {"keys_file": path}})
    before = KEYS[form]["keys"]
    if (now := KEYS[form].get("now", before)) is None:
        with pytest.raises(SetupError, match="keys"):
            check_keys_files(settings)
        return
    assert not check_keys_files(settings)
    assert len(read_keys_file(*settings.keys_files[0]).lines) == len(now)
    for key in {*before, *now}:
        assert tenant_of(settings, f"Bearer {key}".encode()) == (tenant if key in now else "")


def test_a_gateways_row_in_the_store_keeps_every_field():
    """Two releases share a store during an upgrade. Its other documents open in their own tests."""
    [row] = json.loads((STORED / "store-1/gateways.json").read_text())["data"].values()
    assert Row.model_validate(row).model_dump(mode="json") == row
