"""Keeps the provider's signing keys on the board, from its own site or from `jwks_file`."""

import asyncio
from pathlib import Path
from time import monotonic

from gateway.config.followed_file import Content, FollowedFile, read_content
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Board
from gateway.runtime.supervised import Supervised
from gateway.telemetry.logs import fields, log
from gateway.tenants.signing_keys import SIGNING_KEYS, KeySet, Origin, origin_of

FETCH_EVERY = 60.0  # so long may a key that the provider has withdrawn still be trusted
ASKED_GAP = 5.0  # between two fetches that tokens cause, over all workers
_RETRY_AFTER = (1.0, 2.0, 4.0, 10.0)


class SigningKeysFollower:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._origin: Origin | None = None
        self._source: _FromFile | _FromProvider | None = None

    def adopt(self, settings: Settings) -> None:
        """Keys that are on the board stay, since the provider may be away during a takeover."""
        origin = origin_of(settings.auth.oidc) if settings.auth.oidc else None
        if origin == self._origin:
            return
        if isinstance(self._source, _FromProvider):
            self._source.background.cancel()
        self._origin, self._source = origin, None
        known = self._board[SIGNING_KEYS]
        self._board.put_all(SIGNING_KEYS, {origin: known.get(origin, KeySet())} if origin else {})
        if origin:
            issuer, path = origin
            board = self._board
            self._source = _FromFile(board, issuer, path) if path else _FromProvider(board, issuer)

    def look(self) -> None:
        if self._source:
            self._source.look()

    async def refetch(self) -> float:
        """For a token that no known key has signed."""
        source = self._source
        return await source.refetch() if isinstance(source, _FromProvider) else ASKED_GAP


class _FromFile:
    """As with a keys file, one that goes bad admits nobody."""

    def __init__(self, board: Board, issuer: str, path: Path) -> None:
        self._board, self._origin, self._file = board, (issuer, path), FollowedFile(path)
        self._parsed: Content | None = None
        if not board[SIGNING_KEYS][self._origin].keys:
            self._take(read_content(path))

    def look(self) -> None:
        if (content := self._file.look()) and content != self._parsed:
            self._take(content)

    def _take(self, content: Content) -> None:
        from gateway.tenants.jwks import parse_jwks_file

        self._parsed, found = content, KeySet()
        try:
            found = KeySet(parse_jwks_file(self._file.path, content), current=True)
        except SetupError as error:
            log.error("refusing every token: %s", error)
        self._board.put(SIGNING_KEYS, self._origin, found)


class _FromProvider:
    """One fetch runs at a time. One that fails leaves the keys as they are."""

    def __init__(self, board: Board, issuer: str) -> None:
        self.background = BackgroundTasks()
        self._board, self._origin = board, (issuer, None)
        self._supervised = Supervised("signing keys")
        self._due_at = self._may_ask_at = 0.0
        self._fetching = self.background.start(self._fetch())

    def look(self) -> None:
        if self._fetching.done() and monotonic() >= self._due_at:
            self._fetching = self.background.start(self._fetch())

    async def refetch(self) -> float:
        if self._fetching.done() and monotonic() >= self._may_ask_at:
            self._may_ask_at, self._due_at = monotonic() + ASKED_GAP, 0.0
            self.look()
        await asyncio.wait([self._fetching])
        return self._may_ask_at - monotonic()

    async def _fetch(self) -> None:
        from gateway.tenants.jwks import NO_USABLE_KEY
        from gateway.tenants.provider import fetch_signing_keys

        issuer, known = self._origin[0], self._board[SIGNING_KEYS][self._origin].keys
        keys = known
        with self._supervised:
            if not (keys := await asyncio.to_thread(fetch_signing_keys, issuer)):
                raise SetupError(f"the key set of {issuer} {NO_USABLE_KEY}")
        if set(keys) != set(known):
            log.info("the signing keys have changed", extra=fields(issuer=issuer, keys=len(keys)))
            known = keys
        failures = min(self._supervised.in_a_row, len(_RETRY_AFTER))
        self._due_at = monotonic() + (_RETRY_AFTER[failures - 1] if failures else FETCH_EVERY)
        self._board.put(SIGNING_KEYS, self._origin, KeySet(known, current=not failures))
