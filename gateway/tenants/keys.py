"""Finds the tenant of a key or a token. The coordinator reads the files, and asks the provider."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from gateway.config.auth import as_text
from gateway.config.settings import Settings
from gateway.config.tenants import DEFAULT_TENANT, TenantSettings
from gateway.errors import Unauthorized, Unavailable
from gateway.tenants.claims import ClaimRules
from gateway.tenants.keys_file import KeysFile, Source, digest_of, owners
from gateway.tenants.refusals import NoTenant, UnknownSigner
from gateway.tenants.signing_keys import KeySet, Origin, Refetcher, origin_of
from gateway.tenants.tenant import NOBODY, Tenant

if TYPE_CHECKING:
    from gateway.tenants.tokens import Verifier

MAX_SEEN_TOKENS = 10_000  # in each worker; the one that has been unused for longest goes first
_MAX_SUBJECT = 256


class Login(NamedTuple):
    tenant: Tenant
    subject: str = ""  # a token's `sub`
    expires: float = math.inf


class ApiKeys:
    """A key, or a token that was seen before, costs one hash and two lookups at most."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.refetcher: Refetcher | None = None
        self._clock = clock
        self._settings: Settings | None = None
        self._files: Mapping[Source, KeysFile] = {}
        self._key_sets: Mapping[Origin, KeySet] = {}
        self._everyone: Login | None = None  # set where no key is needed
        self._keys: dict[bytes, Login] = {}  # by digest
        self._tokens: OrderedDict[bytes, Login] = OrderedDict()
        self._verifier: Verifier | None = None

    def follow(
        self,
        settings: Settings,
        files: Mapping[Source, KeysFile],
        key_sets: Mapping[Origin, KeySet],
    ) -> None:
        self._files, self._key_sets = files, key_sets
        self._adopt(settings)

    def check(self, settings: Settings, authorization: bytes) -> Login:
        """By what is known now. After an UnknownSigner, `check_with_new_keys` has the last word."""
        if settings is not self._settings:
            self._adopt(settings)
        if self._everyone:
            return self._everyone
        scheme, _, secret = authorization.strip().partition(b" ")
        if scheme.lower() != b"bearer":
            raise self._no_key()
        digest = digest_of(secret := secret.strip())
        if login := self._keys.get(digest):
            if login.expires <= self._clock():
                raise Unauthorized("the key has expired; ask an admin for a new one")
            return login
        if login := self._tokens.get(digest):
            self._tokens.move_to_end(digest)
        else:
            login = self._verify(secret, digest)
        if login.expires <= self._clock():
            raise Unauthorized("the token has expired; get a new one")
        if login.tenant is NOBODY:
            raise NoTenant(login.subject)
        return login

    async def check_with_new_keys(self, settings: Settings, authorization: bytes) -> Login:
        answered = not self.refetcher or await self.refetcher.wait()
        try:
            return self.check(settings, authorization)
        except UnknownSigner as refusal:
            if refusal.has_its_key or (answered and self._key_set.current):
                raise
        raise Unavailable(
            "the token cannot be checked now, since the gateway cannot get its provider's signing "
            "keys (auth.oidc); retry, and see the gateway's log if this lasts"
        )

    async def require(self, settings: Settings, authorization: bytes) -> Tenant:
        try:
            return self.check(settings, authorization).tenant
        except UnknownSigner:
            pass
        return (await self.check_with_new_keys(settings, authorization)).tenant

    def _no_key(self) -> Unauthorized:
        what = "key or token" if self._verifier else "key"
        return Unauthorized(f"this route needs a valid {what}; send Authorization: Bearer KEY")

    def _verify(self, token: bytes, digest: bytes) -> Login:
        if not self._verifier or token.count(b".") != 2:
            raise self._no_key()
        claims = self._verifier.claims_of(token)
        tenant = self._tenants.get(self._rules.tenant_of(claims) or "", NOBODY)
        subject = (as_text(claims.get("sub")) or "")[:_MAX_SUBJECT].encode(errors="replace")
        login = self._tokens[digest] = Login(tenant, subject.decode(), claims["exp"])
        if len(self._tokens) > MAX_SEEN_TOKENS:
            self._tokens.popitem(last=False)
        return login

    def _adopt(self, settings: Settings) -> None:
        """Forgets all tokens, since their signing key may have gone, or their tenant changed."""
        self._tokens.clear()
        named = {DEFAULT_TENANT: TenantSettings(), **settings.tenants}
        tenants = {name: Tenant(name, own, not settings.tenants) for name, own in named.items()}
        self._everyone = None if settings.needs_keys else Login(tenants[DEFAULT_TENANT])
        files = [self._files[source] for source in settings.keys_files if source in self._files]
        self._keys = {
            digest: Login(tenants[name], "", expires)
            for digest, (name, expires) in owners(files)[0].items()
        }
        self._tenants, self._rules = tenants, ClaimRules(settings.tenants)
        self._verifier, self._key_set = None, KeySet()
        if oidc := settings.auth.oidc:
            from gateway.tenants.tokens import Verifier

            self._key_set = self._key_sets.get(origin_of(oidc), KeySet())
            self._verifier = Verifier(oidc, self._key_set.keys)
        self._settings = settings
