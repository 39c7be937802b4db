"""Finds the tenant that a key belongs to, in files that may change while the gateway runs."""

import asyncio
import os
import time
from pathlib import Path

from gateway.config.settings import Settings
from gateway.config.tenants import DEFAULT_TENANT, TenantSettings
from gateway.errors import Unauthorized
from gateway.telemetry.logs import log
from gateway.tenants.keys_file import KeysFile, digest_of, owners, read_keys_file
from gateway.tenants.tenant import NOBODY, Tenant

FOLLOW_EVERY = 0.5
_FILES_PER_TURN = 50  # of the event loop
_SETTLES_IN = 2.0  # seconds; a file's times are too coarse to show a second write before then
_Source = tuple[str, str, Path]


class ApiKeys:
    """A request costs one hash and one lookup, however many tenants there are."""

    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._tenants: dict[str, Tenant] = {}
        self._everyone: Tenant | None = None  # set where no key is needed
        self._files: dict[_Source, KeysFile] = {}
        self._stamps: dict[_Source, object] = {}
        self._by_digest: dict[bytes, Tenant] = {}
        self._said: set[str] = set()

    def identify(self, settings: Settings, authorization: bytes) -> Tenant:
        """NOBODY, if a key is needed and this is none."""
        if settings is not self._settings:
            self.adopt(settings)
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

    def adopt(self, settings: Settings) -> None:
        self._settings, named = settings, {DEFAULT_TENANT: TenantSettings(), **settings.tenants}
        self._tenants = {
            name: Tenant(name, own, not settings.tenants) for name, own in named.items()
        }
        self._everyone = None if settings.needs_keys else self._tenants[DEFAULT_TENANT]
        self._files = {s: self._files.get(s) or read_keys_file(*s) for s in settings.keys_files}
        self._stamps = {s: stamp for s, stamp in self._stamps.items() if s in self._files}
        self._index()

    async def follow(self) -> None:
        """Reads the files that have changed. The owner calls this every FOLLOW_EVERY seconds."""
        changed = False
        for count, source in enumerate(list(self._files), 1):
            if count % _FILES_PER_TURN == 0:
                await asyncio.sleep(0)
            stamp = _stamp(source[2])
            if source in self._files and (stamp is None or stamp != self._stamps.get(source)):
                file = read_keys_file(*source)
                changed |= file != self._files[source]
                self._files[source], self._stamps[source] = file, stamp
        if changed:
            self._index()

    def _index(self) -> None:
        files = self._files.values()
        names, clashes = owners(files)
        self._by_digest = {digest: self._tenants[name] for digest, name in names.items()}
        errors = [f"refusing one key: {clash}" for clash in clashes]
        errors += [f"refusing every key: {error}" for file in files for error in file.errors]
        for line in errors:
            if line not in self._said:
                log.error("%s", line)
        self._said = set(errors)


def _stamp(path: Path) -> object:
    """Changes when the file does. None if that cannot be told."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    if time.time() - found.st_ctime < _SETTLES_IN:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
