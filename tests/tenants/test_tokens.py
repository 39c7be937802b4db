"""Which tokens are admitted, and as whom. No I/O."""

import asyncio
import hmac
import json
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from gateway.config.settings import Settings
from gateway.errors import Forbidden, Unauthorized, Unavailable
from gateway.tenants import keys as keys_module
from gateway.tenants import signing_keys
from gateway.tenants.jwks import parse_jwks
from gateway.tenants.keys import ApiKeys
from gateway.tenants.signing_keys import KeySet, Refetcher
from gateway.tenants.tokens import Verifier
from tests.tenants.tokens import AUDIENCE, ISSUER, Signer, key_set

SIGNER, RSA = Signer(), Signer("rsa", "RS256")


class Door:
    def __init__(self, *keys, **settings):
        self.now = time.time()
        self.keys = ApiKeys(lambda: self.now)
        self.set(*keys, **settings)

    def set(self, *keys, current=True, audience=AUDIENCE, **rules):
        tenants = {name: {"claims": each} if each else {} for name, each in rules.items()}
        oidc = {"issuer": ISSUER, "audience": audience}
        self.settings = Settings(auth={"oidc": oidc}, tenants=tenants)
        found = KeySet(parse_jwks(key_set(*keys), "keys"), current)
        self.keys.follow(self.settings, {}, {(ISSUER, None): found})

    def check(self, token):
        return self.keys.check(self.settings, f"Bearer {token}".encode())

    def require(self, token):
        return self.keys.require(self.settings, f"Bearer {token}".encode())

    def tenant(self, **claims):
        try:
            return self.check(SIGNER.token(**claims)).tenant.name
        except Forbidden:
            return None


def by_hand(header, sign=lambda _: b""):
    signed = b".".join(base64url_encode(json.dumps(x).encode()) for x in (header, RSA.claims()))
    return (signed + b"." + base64url_encode(sign(signed))).decode()


def with_public_key_as_secret(signed):
    pem = RSA.private.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return hmac.digest(pem, signed, "sha256")


def with_other_claims(token):
    head, _, signature = token.split(".")
    return ".".join([head, SIGNER.token(sub="root").split(".")[1], signature])


@pytest.fixture
def verified(monkeypatch):
    seen, claims_of = [], Verifier.claims_of
    monkeypatch.setattr(Verifier, "claims_of", lambda v, t: seen.append(t) or claims_of(v, t))
    return seen


@pytest.mark.parametrize(
    ("algorithm", "bits"),
    [(a, 2048) for a in ("RS256", "RS512", "PS256", "ES256", "ES384", "ES512", "EdDSA")]
    + [("EdDSA", 448)],
)
def test_each_asymmetric_algorithm(algorithm, bits):
    signer = Signer("two", algorithm, bits)
    login = Door(SIGNER, RSA, signer).check(signer.token())
    assert (login.tenant.name, login.subject) == ("default", "ada")


STRANGER = Signer()
REFUSED = {
    "none": (by_hand({"alg": "none", "kid": "rsa"}), "asymmetric"),
    "None": (by_hand({"alg": "None"}), "asymmetric"),
    "no algorithm": (by_hand({"kid": "rsa"}), "asymmetric"),
    "a list of algorithms": (by_hand({"alg": ["RS256"]}), "asymmetric"),
    "HMAC": (by_hand({"alg": "HS256", "kid": "rsa"}, with_public_key_as_secret), "asymmetric"),
    "no signature": (by_hand({"alg": "RS256", "kid": "rsa"}), "signature"),
    "zeros": (by_hand({"alg": "ES256", "kid": "one"}, lambda _: bytes(64)), "signature"),
    "a key of another type": (SIGNER.token({"kid": "rsa"}), "signature"),
    "a stranger": (STRANGER.token(), "signature"),
    "its own key": (STRANGER.token({"jwk": STRANGER.jwk(), "kid": "mine"}), "signature"),
    "changed claims": (with_other_claims(SIGNER.token()), "signature"),
    "a key id that is no text": (by_hand({"alg": "RS256", "kid": [1]}), "well-formed"),
    "an unknown duty": (SIGNER.token({"crit": ["x"], "x": 1}), "well-formed"),
    "no object": (SIGNER.sign(b"[1]"), "well-formed"),
    "deep": (SIGNER.sign(b"[" * 5000), "well-formed"),
    "oversized": (SIGNER.token(pad="x" * 12_000), "longer than 15000"),
    "another issuer": (SIGNER.token(iss=f"{ISSUER}/"), "auth.oidc.issuer"),
    "part of the issuer": (SIGNER.token(iss=ISSUER[:-1]), "auth.oidc.issuer"),
    "no issuer": (SIGNER.token(iss=None), "auth.oidc.issuer"),
    "another audience": (SIGNER.token(aud=["triton2"]), "auth.oidc.audience"),
    "an odd audience": (SIGNER.token(aud={"triton": 1}), "auth.oidc.audience"),
    "no audience": (SIGNER.token(aud=None), "auth.oidc.audience"),
    "expired": (SIGNER.token(exp=time.time() - 1), "expired"),
    **{
        f"exp {name}": (SIGNER.token(exp=value), "no time in exp")
        for name, value in {
            "absent": None,
            "text": "9999999999",
            "true": True,
            "nan": float("nan"),
            "infinite": float("inf"),
            "huge": 10**400,
        }.items()
    },
    "early": (SIGNER.token(nbf=time.time() + 36_000), "not valid yet"),
    "an odd start": (SIGNER.token(nbf=[]), "well-formed"),
    "no token": ("abc", "needs a valid key or token"),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_what_is_refused_and_why(case):
    token, why = REFUSED[case]
    door = Door(SIGNER, RSA)
    for _ in range(2):
        with pytest.raises(Unauthorized, match=why) as caught:
            await door.require(token)
        assert token[:20] not in caught.value.message


def test_what_providers_differ_in_is_admitted():
    unnamed = Signer(None)
    door = Door(Signer("old"), SIGNER, unnamed.jwk(kid="new"))
    assert door.check(unnamed.token()).subject == "ada"
    assert door.tenant(aud=["account", AUDIENCE], nbf=time.time() + 10, iat=time.time() + 10)
    subjects = [door.check(SIGNER.token(sub=sub)).subject for sub in (None, 7, {}, "\ud800" * 999)]
    assert subjects == ["", "7", "", "?" * 256]


def test_a_key_signs_only_with_the_algorithm_that_it_names():
    with pytest.raises(Unauthorized, match="signature"):
        Door(RSA.jwk(alg="PS256")).check(RSA.token())


def test_only_strong_public_keys_for_signatures_are_kept():
    unfit = [
        {"kty": "oct", "k": "c2VjcmV0", "kid": "shared"},
        Signer("weak", "RS256", 1024),
        *(RSA.jwk(**more) for more in ({"use": "enc"}, {"alg": "HS256"}, {"key_ops": ["wrapKey"]})),
        *(SIGNER.jwk(x="AA"), RSA.jwk(n=5), {"kty": ["RSA"]}, None),
    ]
    (kept,) = parse_jwks(key_set(*unfit, RSA.jwk(private=True)), "keys")
    assert json.loads(kept.jwk).keys() == {"kty", "n", "e"}


@pytest.mark.parametrize(
    ("wanted", "claims", "matches"),
    [
        ({"groups": "ml"}, {"groups": "ml"}, True),
        ({"groups": "ml"}, {"groups": [{}, None, "ml"]}, True),
        ({"groups": "ml"}, {"groups": "ml-search"}, False),
        ({"groups": "ml"}, {"groups": ["ML", " ml", ["ml"], {"ml": 1}]}, False),
        ({"groups": "ml"}, {"groups": {"ml": True}}, False),
        ({"groups": "ml"}, {}, False),
        ({"groups": "ml", "team": "a"}, {"groups": "ml", "team": "b"}, False),
        ({"groups": "ml", "team": "a"}, {"groups": "ml", "team": "a"}, True),
        ({"realm.roles": "ml"}, {"realm": {"roles": ["ml"]}}, True),
        ({"realm.roles": "ml"}, {"realm": "roles"}, False),
        ({"https://a.example/groups": "ml"}, {"https://a.example/groups": ["ml"]}, True),
        ({"kubernetes.io.pod.name": "a"}, {"kubernetes.io": {"pod": {"name": "a"}}}, True),
        ({"a.b": "inner"}, {"a.b": "outer", "a": {"b": "inner"}}, False),
        ({"verified": True}, {"verified": True}, True),
        ({"verified": True}, {"verified": 1}, False),
        ({"verified": False}, {}, False),
        ({"level": 1}, {"level": True}, False),
        ({"repository_id": 74}, {"repository_id": "74"}, True),
    ],
)
def test_claims(wanted, claims, matches):
    assert Door(SIGNER, team=wanted).tenant(**claims) == ("team" if matches else None)


def test_the_first_tenant_in_the_file_wins_and_one_without_claims_matches_nothing():
    door = Door(SIGNER, z={"g": "z"}, default={"g": "d"}, a={"g": "a"})
    assert [door.tenant(g=list(held)) for held in ("adz", "ad", "a", "")] == [
        *("z", "default", "a", None)
    ]
    assert Door(SIGNER, default=None).tenant() is None


def test_a_token_is_verified_once_and_still_expires(verified):
    door = Door(SIGNER)
    token = SIGNER.token(exp=door.now + 5)
    assert door.check(token) == door.check(token) and len(verified) == 1
    door.now += 5
    with pytest.raises(Unauthorized, match="expired"):
        door.check(token)


def test_a_seen_token_follows_its_key_and_the_settings():
    door, token = Door(SIGNER, a={"sub": "ada"}), SIGNER.token()
    assert door.check(token).tenant.name == "a"
    door.set(SIGNER, b={"sub": "ada"})
    assert door.check(token).tenant.name == "b"
    for keys, more in ([RSA], {}), ([SIGNER], {"audience": "new"}), ([SIGNER], {"b": {"x": 1}}):
        door.set(SIGNER)
        door.check(token)
        door.set(*keys, **more)
        with pytest.raises((Unauthorized, Forbidden)):
            door.check(token)


def test_the_tokens_that_are_remembered_are_limited_and_one_in_use_stays(monkeypatch, verified):
    monkeypatch.setattr(keys_module, "MAX_SEEN_TOKENS", 3)
    door, (busy, *others) = Door(SIGNER), [SIGNER.token(jti=n) for n in range(9)]
    for token in (*others, others[0]):
        door.check(busy)
        door.check(token)
    assert [verified.count(token.encode()) for token in (busy, others[0])] == [1, 2]


async def test_with_the_provider_away_only_a_key_that_is_not_known_is_worth_a_retry():
    door = Door(SIGNER, current=False)
    assert (await door.require(SIGNER.token())).name == "default"
    with pytest.raises(Unauthorized):
        await door.require(STRANGER.token())
    with pytest.raises(Unavailable, match="signing keys"):
        await door.require(RSA.token())


async def test_requests_share_one_question_and_only_so_many_wait(monkeypatch):
    async def ask():
        asked.append(True)
        door.set(SIGNER, RSA)
        return 600

    monkeypatch.setattr(signing_keys, "_MAX_WAITING", 5)
    door, asked = Door(SIGNER), []
    door.keys.refetcher = Refetcher(ask)
    token = RSA.token()
    found = await asyncio.gather(*[door.require(token) for _ in range(7)], return_exceptions=True)
    assert [isinstance(each, Unavailable) for each in found] == [False] * 5 + [True] * 2
    with pytest.raises(Unauthorized):
        await door.require(Signer("made up").token())
    assert len(asked) == 1


async def test_a_fetch_that_hangs_holds_no_request_for_long(monkeypatch):
    async def ask():
        await ended.wait()
        return 0

    monkeypatch.setattr(signing_keys, "_WAITS_AT_MOST", 0.01)
    door, ended = Door(SIGNER), asyncio.Event()
    door.keys.refetcher = Refetcher(ask)
    with pytest.raises(Unavailable):
        await door.require(RSA.token())
    ended.set()
