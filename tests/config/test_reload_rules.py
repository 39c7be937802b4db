import re
from pathlib import Path

import pytest

from gateway.config.explain import walk_settings
from gateway.config.reload import NEED_A_RESTART, refuse_if_keys_go_off, without_restart
from gateway.config.settings import Settings
from gateway.errors import SetupError


def test_what_needs_a_restart_keeps_its_value_and_is_named():
    new = Settings(port=1, timeout_ms=5, log={"format": "json", "level": "debug"})
    merged, named = without_restart(Settings(), new)
    assert merged == Settings(timeout_ms=5, log={"level": "debug"})
    assert named == ["port", "log.format"]


def test_keys_may_move_to_a_tenant_but_not_go_off():
    locked = Settings(auth={"api_keys_file": "a"})
    refuse_if_keys_go_off(locked, Settings(tenants={"search": {"keys_file": "a"}}))
    refuse_if_keys_go_off(Settings(), locked)
    with pytest.raises(SetupError, match="let everyone in"):
        refuse_if_keys_go_off(locked, Settings(tenants={"default": {"share": 2}}))


def test_the_reference_marks_exactly_the_settings_that_need_a_restart():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    marked = set(re.findall(r"^\| `([a-z][\w.]+)` \|.*\*\*Restart\.\*\* \|$", page, re.MULTILINE))
    names = [name for name, _ in walk_settings()]
    assert marked == {n for n in names if n in NEED_A_RESTART or n.split(".")[0] in NEED_A_RESTART}
