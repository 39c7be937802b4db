"""What can be said of `auth.oidc` before the start, without a call to the provider."""

from gateway.config.followed_file import read_content
from gateway.config.settings import Settings
from gateway.errors import SetupError


def check_oidc_extra(settings: Settings) -> None:
    if not settings.auth.oidc:
        return
    try:
        from jwt.algorithms import RSAAlgorithm  # noqa: F401  # it is there only with cryptography
    except ImportError:
        raise SetupError(
            "auth.oidc needs the `oidc` extra: `pip install '.[oidc]'` in a clone"
        ) from None


def check_oidc(settings: Settings, in_use: Settings | None = None) -> list[str]:
    """Returns warnings. A file that is already followed does not hold up a reload."""
    if not (oidc := settings.auth.oidc):
        return []
    from gateway.tenants.jwks import parse_jwks_file

    followed = in_use and in_use.auth.oidc and in_use.auth.oidc.jwks_file
    if oidc.jwks_file and oidc.jwks_file != followed:
        parse_jwks_file(oidc.jwks_file, read_content(oidc.jwks_file))
    rules = [(name, own.claims.items()) for name, own in settings.tenants.items() if own.claims]
    if settings.tenants and not rules:
        return ["no tenant has claims, so every token gets 403; set tenants.NAME.claims"]
    warnings = []
    earlier: dict[tuple[str, str], list[tuple[str, set[tuple[str, str]]]]] = {}  # by one claim
    for name, wanted in rules:
        wider = (t for claim in wanted for t, its in earlier.get(claim, ()) if its <= wanted)
        if first := next(wider, None):
            warnings.append(
                f"no token can belong to the tenant {name}, since {first} comes first and takes "
                f"all that it would; move {name} above {first}"
            )
        else:
            rarest = min(wanted, key=lambda claim: len(earlier.get(claim, ())))
            earlier.setdefault(rarest, []).append((name, set(wanted)))
    return warnings
