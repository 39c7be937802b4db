"""Finds the tenant that a key belongs to. The coordinator reads the files, and follows them."""

from collections.abc import Mapping

from gateway.config.settings import Settings
from gateway.config.tenants import DEFAULT_TENANT, TenantSettings
from gateway.errors import Unauthorized
from gateway.tenants.keys_file import KeysFile, Source, digest_of, owners
from gateway.tenants.tenant import NOBODY, Tenant


class ApiKeys:
    """A request costs one hash and one lookup, however many tenants there are."""

    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._files: Mapping[Source, KeysFile] = {}
        self._everyone: Tenant | None = None  # set where no key is needed
        self._by_digest: dict[bytes, Tenant] = {}

    def follow(self, settings: Settings, files: Mapping[Source, KeysFile]) -> None:
        self._files = files
        self._adopt(settings)

    def identify(self, settings: Settings, authorization: bytes) -> Tenant:
        """NOBODY, if a key is needed and this is none."""
        if settings is not self._settings:
            self._adopt(settings)
        if self._everyone:
            return self._everyone
        scheme, _, key = authorization.strip().partition(b" ")
        if scheme.lower() != b"bearer":
            return NOBODY
        return self._by_digest.get(digest_of(key.strip()), NOBODY)

    def require(self, settings: Settings, authorization: bytes) -> Tenant:
        if (tenant := self.identify(settings, authorization)) is NOBODY:
            raise Unauthorized("this route needs a valid key; send Authorization: Bearer KEY")
        return tenant

    def _adopt(self, settings: Settings) -> None:
        self._settings, named = settings, {DEFAULT_TENANT: TenantSettings(), **settings.tenants}
        tenants = {name: Tenant(name, own, not settings.tenants) for name, own in named.items()}
        self._everyone = None if settings.needs_keys else tenants[DEFAULT_TENANT]
        files = [self._files[source] for source in settings.keys_files if source in self._files]
        self._by_digest = {digest: tenants[name] for digest, name in owners(files)[0].items()}
