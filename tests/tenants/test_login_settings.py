"""`auth.oidc` and `claims`, as `check` reads them."""

import os
import sys

import pytest

from gateway.config.reload import refuse_if_keys_go_off
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.server.preflight import check_files
from gateway.tenants.claims import ClaimRules
from tests.docs.reader import blocks
from tests.support.settings import load_settings
from tests.tenants.tokens import Signer, key_set

OIDC = "auth: {oidc: {issuer: 'https://login.invalid', audience: triton}}\n"
IN_FILE = "auth: {oidc: {issuer: 'http://inside.invalid', audience: 123, jwks_file: jwks.json}}"


@pytest.fixture
def check(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
        monkeypatch.delenv(name)

    def check(text):
        (tmp_path / "gateway.yaml").write_text(text)
        settings, warnings = load_settings(None, str(tmp_path / "gateway.yaml"))
        return settings, warnings + check_files(settings)

    return check


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("auth:\n  oidc:\n", "auth.oidc: it is empty"),
        ("auth: {oidc: {}}", "set issuer"),
        ("auth: {oidc: {issuer: 'https://a.invalid'}}", "set audience"),
        ("auth: {oidc: {issuer: 'https://a.invalid', audience: ''}}", "give a value"),
        ("auth: {oidc: {isuer: a}}", 'did you mean "issuer"'),
        ("auth: {issuer: a}", "did you mean auth.oidc.issuer"),
        (OIDC.replace("https", "http"), "plain HTTP"),
        (OIDC.replace("https://login", "http://localhost"), "plain HTTP"),
        (OIDC.replace("https://", ""), "https://HOST"),
        (OIDC.replace("login", "me:s3cr3t@login"), "https://HOST"),
        (OIDC.replace("invalid", "invalid/.well-known/openid-configuration"), "end issuer"),
        (IN_FILE, "cannot read auth.oidc.jwks_file"),
        (IN_FILE.replace("jwks.json", ""), "cannot read auth.oidc.jwks_file"),
        ("tenants: {a: {claims: {g: a}}}", "set auth.oidc"),
        ("tenants: {default: {claims: {g: a}}}", "set auth.oidc"),
        (OIDC + "tenants: {a: {share: 2}}", "keys_file, or its claims"),
        (OIDC + "tenants: {a: {claims: {}}}", "tenants.a.claims: name a claim"),
        (OIDC + "tenants: {a: {claims: }}", "tenants.a.claims: it is empty"),
        (OIDC + "tenants: {a: {claims: {g: , h: a}}}", "claims.g: it is empty"),
        (OIDC + "tenants: {a: {claims: {g: ' '}}}", "give a value"),
        (OIDC + "tenants: {a: {claims: {g: [a, b]}}}", "not a list"),
        (OIDC + "tenants: {a: {claims: {g: {h: a}}}}", "dotted name"),
    ],
)
def test_a_mistake_is_named(check, text, why):
    with pytest.raises(SetupError, match=why) as caught:
        check(text)
    assert "s3cr3t" not in str(caught.value)


@pytest.mark.parametrize("host", ["localhost:9400", "127.0.0.1", "[::1]:1/realm"])
def test_plain_http_is_for_loopback(check, host):
    assert check(OIDC.replace("https://login.invalid", f"http://{host}"))[0].needs_keys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_jwks_file_lies_beside_the_config_file(check, tmp_path, encoding):
    (tmp_path / "jwks.json").write_text(key_set(Signer()).decode() + "\r\n", encoding)
    assert check(IN_FILE)[0].auth.oidc.audience == "123"
    (tmp_path / "jwks.json").write_text('{"keys": [{"kty": "oct", "k": "AA"}]}', encoding)
    with pytest.raises(SetupError, match="no public key"):
        check(IN_FILE)


def test_claims_stay_as_typed_and_variables_add_to_them(check, monkeypatch):
    monkeypatch.setenv("GATEWAY_TENANTS__A__CLAIMS__TEAM", "007")
    monkeypatch.setenv("GATEWAY_TENANTS__B__CLAIMS", '{"Ok": true}')
    settings, warnings = check(OIDC + "tenants: {a: {claims: {id: 010, v: 1.10}}}")
    assert settings.tenants["a"].claims == {"id": "010", "v": "1.10", "team": "007"}
    assert settings.tenants["b"].claims == {"Ok": "true"} and not warnings


def test_a_claim_is_a_boolean_only_if_it_is_spelled_as_one(check):
    tenants = "tenants: {claims: {admin: yes, claims: {country: NO, beta: on, verified: True}}}"
    tenant = check(OIDC + tenants)[0].tenants["claims"]
    assert tenant.admin and tenant.claims == {"country": "NO", "beta": "on", "verified": "true"}


def test_tenants_that_no_token_can_reach_are_pointed_out(check):
    wide, narrow = "all: {claims: {org: a}}", "ops: {claims: {org: a, g: ops}}"
    assert not check(f"{OIDC}tenants: {{{narrow}, {wide}}}")[1]
    assert "move ops above all" in check(f"{OIDC}tenants: {{{wide}, {narrow}}}")[1][0]
    assert "every token gets 403" in check(OIDC + "tenants: {default: {share: 2}}")[1][0]


def test_a_reload_cannot_switch_tokens_off(check):
    with pytest.raises(SetupError, match="let everyone in"):
        refuse_if_keys_go_off(check(OIDC)[0], Settings())


@pytest.mark.parametrize("rest", ["", "tenants:", "tenants: {}"])
def test_to_remove_the_last_tenant_does_not_let_every_token_in(check, rest):
    team = check(OIDC + "tenants: {a: {claims: {g: a}}}")[0]
    everyone, nobody = check(OIDC + rest)[0], check(OIDC + "tenants: {default: {}}")[0]
    with pytest.raises(SetupError, match="every token"):
        refuse_if_keys_go_off(team, everyone)
    assert ClaimRules(nobody.tenants).tenant_of({"g": "a"}) is None
    for old, new in (team, nobody), (everyone, everyone), (everyone, team):
        refuse_if_keys_go_off(old, new)


def test_without_the_extra_it_says_what_to_install(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "jwt.algorithms", None)
    with pytest.raises(SetupError, match="`oidc` extra"):
        check(OIDC)


def test_the_guides_example_is_valid(check, tmp_path):
    for tenant in "search", "analytics", "ops":
        (tmp_path / f"{tenant}.keys").write_text(f"{tenant}-key")
    (example,) = [text for _, text in blocks("tenants.md") if "oidc:" in text]
    assert not check(example)[1]
