"""Reads a JSON Web Key Set. It needs the extra `oidc`, so import it only once that is set."""

import json
from pathlib import Path
from typing import Any

import jwt

from gateway.config.followed_file import Content
from gateway.errors import SetupError
from gateway.tenants.signing_keys import SigningKey

MAX_BYTES = 2**20
MAX_KEYS = 100
_RSA_BITS = range(2048, 8193)
# By a key's type and curve. A token's own word for its algorithm counts only within these.
_ALGORITHMS = {
    ("RSA", None): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): ("EdDSA",),
    ("OKP", "Ed448"): ("EdDSA",),
}
ASYMMETRIC = tuple(dict.fromkeys(name for names in _ALGORITHMS.values() for name in names))
NO_USABLE_KEY = (
    "holds no public key for signatures; "
    "give it an RSA key of 2048 to 8192 bits, or an EC or EdDSA key"
)


def read_object(data: bytes, name: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise SetupError(f"{name} is larger than 1 MiB; check that it is the right one")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise SetupError(f"{name} is no JSON object; check that it is the right one")
    return document


def parse_jwks(data: bytes, name: str) -> tuple[SigningKey, ...]:
    """Leaves out keys for other purposes, and those that are secret, weak or broken."""
    entries = read_object(data, name).get("keys")
    if not isinstance(entries, list):
        raise SetupError(f'{name} is no key set; it must look like {{"keys": [...]}}')
    if len(entries) > MAX_KEYS:
        raise SetupError(f"{name} has more than {MAX_KEYS} keys; remove those that are not in use")
    return tuple(key for entry in entries if (key := _signing_key(entry)))


def parse_jwks_file(path: Path, content: Content) -> tuple[SigningKey, ...]:
    name = f"auth.oidc.jwks_file {path}"
    if content.error:
        raise SetupError(f"cannot read {name}: {content.error}")
    if not (keys := parse_jwks(content.data, name)):
        raise SetupError(f"{name} {NO_USABLE_KEY}")
    return keys


def public_key(key: SigningKey) -> Any:
    return jwt.get_algorithm_by_name(key.algorithms[0]).from_jwk(key.jwk)


def _signing_key(entry: Any) -> SigningKey | None:
    if not isinstance(entry, dict):
        return None
    text = {name: value for name, value in entry.items() if isinstance(value, str)}
    operations = entry.get("key_ops") or ["verify"]
    verifies = isinstance(operations, list) and "verify" in operations
    kind = text.get("kty", "")
    fitting = _ALGORITHMS.get((kind, None if kind == "RSA" else text.get("crv")), ())
    algorithms = tuple(name for name in fitting if name == (entry.get("alg") or name))
    if not (algorithms and verifies and (entry.get("use") or "sig") == "sig"):
        return None
    public = {name: text[name] for name in ("kty", "crv", "n", "e", "x", "y") if name in text}
    key = SigningKey(text.get("kid"), algorithms, json.dumps(public))
    try:
        loaded = public_key(key)
    except (jwt.PyJWTError, ValueError):
        return None
    return key if kind != "RSA" or loaded.key_size in _RSA_BITS else None
