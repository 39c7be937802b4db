"""The settings that say who may call: keys, and the tokens of an OIDC provider."""

import ipaddress
import json
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema, model_validator

from gateway.config.types import File, Section


def as_text(value: object) -> str | None:
    """Claims are compared as text, since providers write `7` or `"7"`, and `true` or `"true"`."""
    if isinstance(value, str):
        return value
    return json.dumps(value) if isinstance(value, bool | int | float) else None


def is_https(url: str) -> bool:
    return _scheme_and_host(url)[0] == "https"


def is_local_http(url: str) -> bool:
    scheme, host = _scheme_and_host(url)
    try:
        return scheme == "http" and (host == "localhost" or ipaddress.ip_address(host).is_loopback)
    except ValueError:
        return False


def _scheme_and_host(url: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
        plain = url.isascii() and url.isprintable() and " " not in url and "@" not in parts.netloc
        if plain and parts.hostname and parts.port != 0:
            return parts.scheme, parts.hostname
    except ValueError:
        pass
    return "", ""


def _one_value(value: object) -> str:
    if isinstance(value, dict):
        raise ValueError("give one value; a dotted name reaches into an object, as in a.b: VALUE")
    if isinstance(value, list):
        raise ValueError("give one value, and not a list")
    if not (text := as_text(value)) or not text.strip():
        raise ValueError("give a value, in quotes if it is text")
    return text


def _not_empty(claims: dict[str, str]) -> dict[str, str]:
    if not claims or "" in claims:
        raise ValueError("name a claim that its tokens have, as in {groups: search}, or drop it")
    return claims


_OneValue = Annotated[
    str, BeforeValidator(_one_value), WithJsonSchema({"type": ["string", "number", "boolean"]})
]
Claims = Annotated[dict[str, _OneValue], AfterValidator(_not_empty)]


class Oidc(Section):
    issuer: _OneValue = ""
    audience: _OneValue = ""
    jwks_file: File | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        """Its messages never hold the issuer, which may have been given a password."""
        if not self.issuer:
            raise ValueError("set issuer to the provider's URL, as its tokens have it in iss")
        if not self.audience:
            raise ValueError("set audience to the name that tokens for this gateway have in aud")
        if self.jwks_file:  # the issuer is then only a name
            return self
        if not (is_https(self.issuer) or is_local_http(self.issuer)):
            raise ValueError(
                "write issuer as https://HOST or https://HOST/PATH; over plain HTTP anyone on the "
                "way could swap its signing keys, so that needs localhost, or jwks_file"
            )
        if any(part in self.issuer for part in ("?", "#", "/.well-known/")):
            raise ValueError("end issuer before any ?, # or /.well-known/, as tokens do in iss")
        return self


class Auth(Section):
    api_keys_file: File | None = None
    oidc: Oidc | None = None
