"""Bearer keys, from a file that may change while the gateway runs."""

import hashlib
import hmac
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from gateway.config.settings import Auth
from gateway.errors import SetupError, Unauthorized
from gateway.telemetry.logs import log

_REREAD_AFTER = 1.0


def read_keys(path: Path) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise SetupError(f"cannot read auth.api_keys_file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"auth.api_keys_file {path} is not UTF-8; save it so") from None
    keys = [key for line in lines if (key := line.strip()) and not key.startswith("#")]
    if not keys:
        raise SetupError(f"auth.api_keys_file {path} holds no key; write one on each line")
    return keys


class ApiKeys:
    """Checks keys. It rereads the keys file after a second, or when the settings name another."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._digests: list[bytes] = []
        self._problem = ""
        self._read_from: Path | None = None
        self._read_at = 0.0

    def allow(self, auth: Auth, authorization: bytes) -> bool:
        path = auth.api_keys_file
        if path is None:
            return True
        if path is not self._read_from or self._clock() - self._read_at >= _REREAD_AFTER:
            self._reread(path)
        scheme, _, key = authorization.strip().partition(b" ")
        # Every digest is compared, so that the time taken says nothing about any key.
        digest = hashlib.sha256(key.strip()).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        return matches > 0 and scheme.lower() == b"bearer"

    def require(self, auth: Auth, authorization: bytes) -> None:
        if not self.allow(auth, authorization):
            raise Unauthorized("this route needs a valid key; send Authorization: Bearer KEY")

    def _reread(self, path: Path) -> None:
        self._read_from, self._read_at = path, self._clock()
        try:
            keys, self._problem = read_keys(path), ""
        except SetupError as error:
            if self._problem != str(error):
                log.error("refusing every key: %s", error)
            keys, self._problem = [], str(error)
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
