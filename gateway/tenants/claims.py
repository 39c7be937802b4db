"""Finds the tenant that a token's claims belong to. No I/O."""

from collections.abc import Mapping
from typing import Any

from gateway.config.auth import as_text
from gateway.config.tenants import DEFAULT_TENANT, TenantSettings


class ClaimRules:
    def __init__(self, tenants: Mapping[str, TenantSettings]) -> None:
        self._rules = [
            (name, set(own.claims.items())) for name, own in tenants.items() if own.claims
        ]
        if not tenants:
            self._rules = [(DEFAULT_TENANT, set())]
        self._names = {claim for _, wanted in self._rules for claim, _ in wanted}

    def tenant_of(self, claims: Mapping[str, Any]) -> str | None:
        """The first one, in the order of the settings, all of whose claims the token has."""
        held = {(name, as_text(each)) for name in self._names for each in _values(claims, name)}
        return next((tenant for tenant, wanted in self._rules if wanted <= held), None)


def _values(claims: Mapping[str, Any], name: str) -> list[Any]:
    """A dot may be part of a key, as in a URL or `kubernetes.io`. The longest key wins."""
    if name in claims:
        return claims[name] if isinstance(claims[name], list) else [claims[name]]
    key = name
    while key := key.rpartition(".")[0]:
        if isinstance(claims.get(key), dict):
            return _values(claims[key], name[len(key) + 1 :])
    return []
