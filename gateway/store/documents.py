"""The store: small JSON documents, each changed atomically against all other gateways."""

import asyncio
import contextlib
import json
import random
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gateway.runtime.board import Board, Value
from gateway.store.backend import Backend, StoreAway
from gateway.store.folder import FolderBackend
from gateway.store.redis import RedisBackend
from gateway.telemetry.events import events
from gateway.telemetry.logs import log

FORMAT = 1
MAX_BYTES = 16 * 2**20  # of one document
_TIMEOUT = 2.0
_LONGEST_PAUSE = 0.05  # after another gateway was quicker
_WRITING = ""  # one write that works shows that all do

Document = dict[str, Any]

GATEWAY_ID = Value("gateway id", "")
STORE_PROBLEM = Value("store problem", "")  # why it is away


def open_store(setting: str | Path | None, board: Board, quiet: bool = False) -> "Store | None":
    if setting is None:
        return None
    backend = FolderBackend(setting) if isinstance(setting, Path) else RedisBackend(setting)
    return Store(backend, board, quiet)


class Store:
    """Its calls raise StoreAway within two seconds, and it tells the operator by itself.

    A document that is not `durable` need not survive a power cut, and begins anew if damaged.
    """

    def __init__(self, backend: Backend, board: Board, quiet: bool) -> None:
        self.me = board.get(GATEWAY_ID) or secrets.token_hex(6)  # lasts until the gateway restarts
        board.set(GATEWAY_ID, self.me)
        self._backend, self._board, self._quiet = backend, board, quiet
        self._read: dict[str, tuple[bytes, Document]] = {}
        self._problems: dict[str, str] = {}  # of reading each document, and of writing

    async def read(self, name: str, durable: bool = True) -> Document:
        """Empty if there is none. It is the same object until it changes, so leave it as it is."""
        with self._noting(name):
            async with asyncio.timeout(_TIMEOUT):
                data, _ = await self._backend.get(name)
            if name not in self._read or self._read[name][0] != data:
                self._read[name] = data, self._parse(name, data, durable)
            return self._read[name][1]

    async def update(
        self, name: str, change: Callable[[Document, float], Document], durable: bool = True
    ) -> Document:
        """`change` gets the document and the store's clock. It may be called several times."""
        give_up_at, pause = asyncio.get_running_loop().time() + _TIMEOUT, 0.002

        async def prepare() -> tuple[bytes, bytes, Document]:
            old, now = await self._backend.get(name)
            document = change(self._parse(name, old, durable), now)
            new = json.dumps({"format": FORMAT, "data": document}).encode()
            if len(new) > MAX_BYTES:
                raise StoreAway(f"{self._backend.describe(name)} would pass 16 MiB")
            return old, new, document

        with self._noting(name):
            async with asyncio.timeout_at(give_up_at):
                old, new, document = await prepare()
        if new != old:
            with self._noting(_WRITING):
                async with asyncio.timeout_at(give_up_at):
                    while not await self._backend.swap(name, old, new, durable):
                        pause = min(2 * pause, _LONGEST_PAUSE)
                        await asyncio.sleep(random.uniform(0, pause))
                        old, new, document = await prepare()
        return document

    async def aclose(self) -> None:
        await self._backend.close()

    def damaged(self, name: str) -> StoreAway:
        """Raise it from a `change` that cannot make sense of its document."""
        return StoreAway(f"{self._backend.describe(name)} is damaged; restore or remove it")

    def _parse(self, name: str, data: bytes, durable: bool) -> Document:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(data or json.dumps({"format": FORMAT, "data": {}})):
                case {"format": int(number)} if number > FORMAT:
                    raise StoreAway(
                        f"{self._backend.describe(name)} has format {number}, and this release "
                        f"reads only format {FORMAT}; upgrade the gateway"
                    )
                case {"format": int(number), "data": dict(document)} if number == FORMAT:
                    return document
        if durable:
            raise self.damaged(name)
        return {}

    @contextlib.contextmanager
    def _noting(self, kind: str) -> Iterator[None]:
        try:
            yield
        except (StoreAway, TimeoutError) as error:
            self._problems[kind] = problem = str(error) or "no answer"
            raise StoreAway(problem) from None
        else:
            self._problems.pop(kind, None)
        finally:
            self._tell(next(iter(self._problems.values()), ""))

    def _tell(self, problem: str) -> None:
        was_away = bool(self._board.get(STORE_PROBLEM))
        self._board.set(STORE_PROBLEM, problem)
        if bool(problem) == was_away or self._quiet:
            return
        if problem:
            log.warning("the store is away, so the gateway goes by what it knows: %s", problem)
            events.add("store", "the store is away", problem, warning=True)
        else:
            log.info("the store is no longer away")
            events.add("store", "the store is back")
