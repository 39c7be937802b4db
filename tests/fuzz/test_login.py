"""A damaged token, key set or line of a keys file is refused with a message, and admits nobody."""

import json
import random
from collections import Counter
from pathlib import Path

from jwt.utils import base64url_decode, base64url_encode

from gateway.config.followed_file import Content
from gateway.config.settings import Settings
from gateway.errors import Forbidden, SetupError, Unauthorized
from gateway.tenants import provider
from gateway.tenants.jwks import parse_jwks
from gateway.tenants.keys import ApiKeys
from gateway.tenants.keys_file import digest_of, parse_keys_file
from gateway.tenants.signing_keys import KeySet
from tests.support.damage import ROUNDS, SPLINTERS, damage, refusals, splice
from tests.tenants.tokens import AUDIENCE, ISSUER, Signer, key_set

SIGNERS = [Signer(name, name) for name in ("RS256", "ES256", "EdDSA")]
SETTINGS = Settings(
    auth={"oidc": {"issuer": ISSUER, "audience": AUDIENCE}},
    tenants={"t": {"claims": {"a.b": "c"}}},
)
CLAIMS = {"a": {"b": ["c", 1]}, "nbf": 1, "iat": 1, "jti": "x"}
IN_JSON = [
    *SPLINTERS,
    b'"none"',
    b'"HS256"',
    b'"RSA"',
    b'"EC"',
    b'"AA"',
    b'"\xc3\xa9"',
    b"[" * 2000,
]
IN_JSON += [b'"crit":["b64"],"b64":false,', b'"P-384"', b'"Ed448"', b"9" * 5000]


def keys_with(jwks):
    keys = ApiKeys()
    keys.follow(SETTINGS, {}, {(ISSUER, None): KeySet(parse_jwks(jwks, "keys"), True)})
    return keys


def status(keys, token):
    try:
        keys.check(SETTINGS, b"Bearer " + token).subject.encode()
    except (Unauthorized, Forbidden) as error:
        error.body("id")
        return error.status
    return 200


def test_damaged_tokens():
    rng, keys = random.Random(0), keys_with(key_set(*SIGNERS))
    tokens = [signer.token(**CLAIMS).encode() for signer in SIGNERS]
    assert [status(keys, token) for token in tokens] == [200] * 3
    for _ in range(ROUNDS):
        parts, at = (token := rng.choice(tokens)).split(b"."), rng.randrange(3)
        if at == 2:
            damaged = splice(token, rng, [b".", b"=", b" ", b"A", b"\xff"])
        else:
            parts[at] = base64url_encode(damage(base64url_decode(parts[at]), rng, IN_JSON))
            damaged = b".".join(parts)
        assert status(keys, damaged) == 401 or damaged.strip().rstrip(b"=") == token, damaged


def test_damaged_claims_that_the_provider_has_signed():
    rng, keys, signer = random.Random(0), keys_with(key_set(*SIGNERS)), SIGNERS[2]
    valid = json.dumps(signer.claims(**CLAIMS)).encode()
    tokens = (signer.sign(damage(valid, rng, IN_JSON)).encode() for _ in range(ROUNDS // 3))
    assert {status(keys, token) for token in tokens} == {200, 401, 403}


def test_damaged_key_sets():
    rng, found = random.Random(0), Counter()
    valid = key_set(*(each.jwk(use="sig", alg=each.kid, key_ops=["verify"]) for each in SIGNERS))
    tokens = [signer.token(**CLAIMS).encode() for signer in SIGNERS]
    for _ in range(ROUNDS // 3):
        try:
            found[status(keys_with(damage(valid, rng, IN_JSON)), rng.choice(tokens))] += 1
        except SetupError:
            found["refused"] += 1
    assert found.keys() == {200, 401, "refused"}


def test_damaged_discovery_documents(monkeypatch):
    def get(url, issuer):
        provider._require_safe(url, issuer)
        return served.pop()

    def read(document):
        served[:] = keys, document
        assert provider.fetch_signing_keys(ISSUER)

    monkeypatch.setattr(provider, "_get", get)  # a damaged address must not be called
    valid = json.dumps({"issuer": ISSUER, "jwks_uri": "https://[::1]:1/keys", "a": [1]}).encode()
    rng, served, keys = random.Random(0), [], key_set(SIGNERS[2])
    assert 0.5 < refusals(read, (damage(valid, rng, IN_JSON) for _ in range(ROUNDS // 3))) < 1


def test_damaged_lines_of_hashes():
    rng, digest, admitted = random.Random(0), digest_of(b"key"), 0
    hashed = b"sha256:" + digest.hex().encode()
    splinters = [
        b" ",
        b"=",
        b"+23:59",
        b"9999-12-31T23:59-23:59",
        b"0001",
        b"\xc5\xbf",
        b"\0",
        b"T",
    ]
    for _ in range(ROUNDS):
        line = splice(hashed + b" expires=2030-01-31T12:00:00Z", rng, splinters)
        found = parse_keys_file(("setting", "t", Path("keys")), Content(line))
        assert found.lines or found.errors
        assert digest_of(hashed) not in found.lines
        assert hashed not in line or digest_of(line.strip()) not in found.lines
        admitted += digest in found.lines
    assert 0 < admitted < ROUNDS / 2
