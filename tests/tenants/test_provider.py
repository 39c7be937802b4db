"""How signing keys are fetched, and kept on the board."""

import asyncio
import ssl
import threading

import pytest
import trustme

from gateway.config.settings import Settings
from gateway.coordinator import signing_keys_follower
from gateway.coordinator.signing_keys_follower import SigningKeysFollower
from gateway.doctor.login import examine_login
from gateway.errors import SetupError
from gateway.runtime.board import Board
from gateway.tenants import provider
from gateway.tenants.provider import fetch_signing_keys
from gateway.tenants.signing_keys import SIGNING_KEYS
from tests.tenants.tokens import Signer, Site, key_set

ONE, TWO = Signer("one"), Signer("two")


@pytest.fixture
def site():
    with Site() as server:
        server.pages["/keys"] = key_set(ONE)
        yield server


def fetched(issuer):
    return [key.id for key in fetch_signing_keys(issuer)]


def test_an_issuer_with_a_path_and_a_final_slash_and_keys_that_have_moved(site):
    site.describe(issuer=f"{site.issuer}/realm/", jwks_uri=f"{site.issuer}/old")
    site.pages |= {f"/realm{site.DISCOVERY}": site.pages.pop(site.DISCOVERY), "/old": "/keys"}
    assert fetched(f"{site.issuer}/realm/") == ["one"]


@pytest.mark.parametrize(
    ("page", "why"),
    [
        (500, "status 500"),
        ("/keys", "status 302"),
        (b"<html>", "no JSON object"),
        (b"[" * 100_000, "no JSON object"),
        (b'{"keys": {}}', "no key set"),
        (b" " * 2**21, "larger than 1 MiB"),
        (key_set(*[ONE] * 101), "more than 100"),
    ],
    ids=range(7),
)
def test_a_bad_answer_is_named(site, page, why):
    site.pages["/keys"] = page
    with pytest.raises(SetupError, match=why):
        fetched(site.issuer)


def test_discovery_must_name_the_same_issuer_and_a_web_address(site, tmp_path):
    (tmp_path / "keys").write_bytes(key_set(ONE))
    for change, why in (
        ({"issuer": f"{site.issuer}/"}, "letter for letter"),
        ({"jwks_uri": None}, "no jwks_uri"),
        ({"jwks_uri": (tmp_path / "keys").as_uri()}, "no HTTPS address"),
    ):
        site.describe(**change)
        with pytest.raises(SetupError, match=why):
            fetched(site.issuer)


def test_https_checks_the_certificate_and_never_leads_to_plain_http(site, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("no_proxy", "*")
    with Site(tls) as secure:
        secure.pages["/keys"] = key_set(TWO)
        with pytest.raises(SetupError, match="CERTIFICATE_VERIFY_FAILED"):
            fetched(secure.issuer)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert fetched(secure.issuer) == ["two"]
        secure.pages["/keys"] = f"{site.issuer}/keys"
        for where in secure, site:
            secure.describe(jwks_uri=f"{where.issuer}/keys")
            with pytest.raises(SetupError, match="no HTTPS address"):
                fetched(secure.issuer)
    assert not site.asked


def test_plain_http_takes_no_proxy(site, monkeypatch):
    with Site() as proxy:
        monkeypatch.setenv("http_proxy", proxy.issuer)
        monkeypatch.setenv("no_proxy", "")
        assert fetched(site.issuer) == ["one"] and not proxy.asked


def test_a_provider_that_hangs_is_given_up(site, monkeypatch):
    monkeypatch.setattr(provider, "_TIMEOUT", 0.2)
    site.pages[site.DISCOVERY] = lambda: ended.wait() and 500
    ended = threading.Event()
    try:
        with pytest.raises(SetupError, match="timed out"):
            fetched(site.issuer)
    finally:
        ended.set()


def test_doctor_says_whether_the_keys_can_be_had(site):
    settings = Settings(auth={"oidc": site.settings})
    assert [*examine_login(settings)] == [
        ("oidc", "passed", f"1 signing key from {site.issuer}", "")
    ]
    for page in 404, key_set():
        site.pages["/keys"] = page
        (finding,) = examine_login(settings)
        assert finding.result == "failed" and site.issuer in finding.found and finding.fix


async def test_the_board_follows_the_provider_and_keeps_its_keys_while_it_is_away(
    site, monkeypatch
):
    async def comes_to(ids, current):
        async with asyncio.timeout(60):
            while on_board() != [(ids, current)]:
                follower.look()
                await asyncio.sleep(0.01)

    def on_board():
        return [([k.id for k in each.keys], each.current) for each in board[SIGNING_KEYS].values()]

    monkeypatch.setattr(signing_keys_follower, "FETCH_EVERY", 0.01)
    monkeypatch.setattr(signing_keys_follower, "_RETRY_AFTER", [0.01])
    follower = SigningKeysFollower(board := Board())
    follower.adopt(settings := Settings(auth={"oidc": site.settings}))
    for page, ids, current in (
        (key_set(ONE), ["one"], True),
        (503, ["one"], False),
        (key_set(TWO), ["two"], True),
        (key_set(), [], False),
        (key_set(ONE), ["one"], True),
        (b"<html>", ["one"], False),
    ):
        site.pages["/keys"] = page
        await comes_to(ids, current)

    follower = SigningKeysFollower(board := board.copy())  # a takeover
    follower.adopt(settings)
    await follower.refetch()
    follower.adopt(Settings(auth={"oidc": site.settings | {"audience": "new"}}))
    assert on_board() == [(["one"], False)]
    follower.adopt(Settings(auth={"oidc": site.settings | {"issuer": f"{site.issuer}/other"}}))
    await follower.refetch()
    assert on_board() == [([], False)]
