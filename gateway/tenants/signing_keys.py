"""The provider's signing keys as the board holds them, and how a worker asks for newer ones."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from gateway.config.auth import Oidc
from gateway.errors import Unavailable
from gateway.runtime.board import Table
from gateway.runtime.messages import Method

_WAITS_AT_MOST = 2.0
_MAX_WAITING = 1024  # requests in each worker; more are answered from the keys that it has

Origin = tuple[str, Path | None]  # the issuer, and any jwks_file


class SigningKey(NamedTuple):
    id: str | None
    algorithms: tuple[str, ...]
    jwk: str  # JSON, with only the public parts


class KeySet(NamedTuple):
    keys: tuple[SigningKey, ...] = ()
    current: bool = False  # the last attempt to read them has worked


SIGNING_KEYS = Table[Origin, KeySet]("signing keys")
# Answers once any fetch has ended, with the seconds for which asking again is of no use.
REFETCH = Method[[], float]("refetch signing keys")


def origin_of(oidc: Oidc) -> Origin:
    return oidc.issuer, oidc.jwks_file


class Refetcher:
    """All of a worker's requests share one question to the coordinator."""

    def __init__(self, ask: Callable[[], Awaitable[float]]) -> None:
        self._ask = ask
        self._asking: asyncio.Task[bool] | None = None
        self._not_before = 0.0
        self._waiting = 0

    async def wait(self) -> bool:
        """Returns whether the keys are now as new as they can be."""
        if monotonic() < self._not_before:
            return True
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask_once())
        if self._waiting >= _MAX_WAITING:
            return False
        self._waiting += 1
        try:
            done, _ = await asyncio.wait([self._asking], timeout=_WAITS_AT_MOST)
        finally:
            self._waiting -= 1
        return any(task.result() for task in done)

    async def _ask_once(self) -> bool:
        try:
            pause = await self._ask()
        except Unavailable:
            return False
        self._not_before = monotonic() + pause
        return True
