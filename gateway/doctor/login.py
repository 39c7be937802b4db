"""Whether the OIDC provider's signing keys can be had."""

from collections.abc import Iterator

from gateway.config.followed_file import read_content
from gateway.config.settings import Settings
from gateway.doctor.report import Finding, Result
from gateway.errors import SetupError


def examine_login(settings: Settings) -> Iterator[Finding]:
    if not (oidc := settings.auth.oidc):
        return
    from gateway.tenants.jwks import NO_USABLE_KEY, parse_jwks_file
    from gateway.tenants.provider import fetch_signing_keys

    try:
        if oidc.jwks_file:
            keys = parse_jwks_file(oidc.jwks_file, read_content(oidc.jwks_file))
        elif not (keys := fetch_signing_keys(oidc.issuer)):
            raise SetupError(f"the key set of {oidc.issuer} {NO_USABLE_KEY}")
    except SetupError as error:
        yield Finding("oidc", Result.FAILED, *str(error).rsplit("; ", 1))
    else:
        count = f"{len(keys)} signing key{'s' * (len(keys) > 1)}"
        yield Finding("oidc", Result.PASSED, f"{count} from {oidc.jwks_file or oidc.issuer}")
