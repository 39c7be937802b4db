"""Keys files, rates and parameters, with no server."""

import contextlib

import pytest

from gateway.config.settings import Settings
from gateway.config.tenants import TenantSettings
from gateway.errors import RateLimited, SetupError
from gateway.tenants.keys_file import check_keys_files
from gateway.tenants.parameters import lower_priority, private_sequence_id
from gateway.tenants.rates import Rates
from gateway.tenants.tenant import Tenant
from gateway.tensors.model import Model
from tests.support.shared import LocalNumbers
from tests.tenants.teams import tenant_of


def settings_with(folder, **texts):
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    tenants = {name: {"keys_file": folder / name} for name in texts if name != "old"}
    auth = {"api_keys_file": folder / "old"} if "old" in texts else {}
    return Settings(tenants=tenants, auth=auth)


@pytest.mark.parametrize("first", ["old", "a"])
def test_a_key_in_two_files_is_an_error_that_names_both_and_not_the_key(tmp_path, first):
    settings = settings_with(tmp_path, **{first: "x\nsecret\n"}, b="\ufeff secret \r\n")
    with pytest.raises(SetupError) as caught:
        check_keys_files(settings)
    message = str(caught.value)
    assert f"{tmp_path / first}, line 2" in message and f"{tmp_path / 'b'}, line 1" in message
    assert "secret" not in message


def test_a_key_that_is_later_copied_to_another_tenant_admits_nobody(tmp_path):
    settings = settings_with(tmp_path, a="one\ntwo", b="three")
    assert tenant_of(settings, b"Bearer one") == "a"
    (tmp_path / "b").write_text("three\none")
    found = [tenant_of(settings, b"Bearer " + key) for key in (b"one", b"two", b"three")]
    assert found == ["", "a", "b"]


@pytest.mark.parametrize(("rate", "offered"), [(200, 1000), (200, 150), (0.5, 10), (1, 3)])
def test_a_rate_holds_over_workers_with_a_burst_of_a_second(rate, offered):
    now, blocks, served = 1000.0, {}, 0
    workers = [Rates(LocalNumbers(row, blocks), lambda: now) for row in range(3)]
    for number in range(60 * offered):
        now += 1 / offered
        with contextlib.suppress(RateLimited):
            workers[number % 3].take("a", rate, for_store=False)
            served += 1
    most = 61 * rate if rate < offered else 60 * offered
    assert 0.8 * most <= served <= most + 1


@pytest.mark.parametrize(
    ("highest", "given", "sent"),
    [("high", 1, 1), ("normal", 1, 2), ("normal", 3, 3), ("low", 1, 3), ("low", None, 3)],
)
def test_tritons_own_priority_is_lowered(highest, given, sent):
    model = Model("m", "1", {}, {}, 1, 1, 1, False, default_priority=2, lowest_priority=3)
    parameters = {"priority": given} if given else {}
    lower_priority(Tenant("a", TenantSettings(max_priority=highest)), model, parameters)
    assert parameters == {"priority": sent}


@pytest.mark.parametrize("given", [1, 2**63 - 1, "call"])
def test_no_tenant_can_cause_the_sequence_id_of_another(given):
    theirs = private_sequence_id("a", given)
    assert type(theirs) is type(given) and theirs == private_sequence_id("a", given)
    for tenant in "b", "default":
        assert theirs not in [private_sequence_id(tenant, guess) for guess in (given, theirs)]
