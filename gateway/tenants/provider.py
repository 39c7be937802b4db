"""Fetches an OIDC provider's signing keys. It blocks, and needs the extra `oidc`."""

import http.client
import urllib.error
import urllib.request
from time import monotonic
from typing import Any

from gateway.config.auth import is_https, is_local_http
from gateway.errors import SetupError, quoted
from gateway.tenants.jwks import MAX_BYTES, parse_jwks, read_object
from gateway.tenants.signing_keys import SigningKey

_TIMEOUT = 5.0  # for each of the two documents
# Some providers' firewalls refuse Python's own name.
_HEADERS = {"Accept": "application/json, */*", "User-Agent": "triton-gateway"}


def fetch_signing_keys(issuer: str) -> tuple[SigningKey, ...]:
    url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
    document = read_object(_get(url, issuer), url)
    if (named := document.get("issuer")) != issuer:
        raise SetupError(
            f"{url} names the issuer {quoted(str(named), 200)}; "
            "auth.oidc.issuer must be the same, letter for letter"
        )
    if not isinstance(keys_url := document.get("jwks_uri"), str):
        raise SetupError(f"{url} has no jwks_uri; set auth.oidc.jwks_file")
    return parse_jwks(_get(keys_url, issuer), keys_url)


def _require_safe(url: str, issuer: str) -> None:
    if not (is_https(url) or (is_local_http(url) and is_local_http(issuer))):
        raise SetupError(
            f"{issuer} points to {quoted(url, 200)}, which is no HTTPS address; "
            "correct that at the provider, or set auth.oidc.jwks_file"
        )


class _SafeRedirects(urllib.request.HTTPRedirectHandler):
    max_redirections = 3

    def __init__(self, issuer: str) -> None:
        self._issuer = issuer

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        _, reply, *_, url = arguments
        reply.close()  # or its body would be read, with no limit
        _require_safe(url, self._issuer)
        return super().redirect_request(*arguments)


def _get(url: str, issuer: str) -> bytes:
    _require_safe(url, issuer)
    # Through a proxy, plain HTTP would leave this machine.
    proxies = urllib.request.ProxyHandler({} if is_local_http(issuer) else None)
    opener = urllib.request.build_opener(proxies, _SafeRedirects(issuer))
    data, give_up_at = bytearray(), monotonic() + _TIMEOUT
    try:
        with opener.open(urllib.request.Request(url, headers=_HEADERS), timeout=_TIMEOUT) as reply:
            while len(data) <= MAX_BYTES and (piece := reply.read1(2**16)):
                data += piece
                if monotonic() > give_up_at:
                    raise TimeoutError("timed out")
    except urllib.error.HTTPError as error:
        error.close()
        raise SetupError(
            f"{url} answers with the status {error.code}; check auth.oidc.issuer and the provider"
        ) from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        why = error.reason if isinstance(error, urllib.error.URLError) else error
        raise SetupError(
            f"cannot fetch {url}: {quoted(str(why), 200)}; check auth.oidc.issuer and the "
            "network, and name a private authority's certificate in SSL_CERT_FILE"
        ) from None
    return bytes(data)
