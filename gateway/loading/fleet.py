"""Keeps this gateway's row in the store, and reads the others'. With no store, it does nothing.

Only loads and unloads wait for it, and not even those once the store is known to be away.
"""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable
from time import monotonic

from gateway.loading.ledger import Ledger
from gateway.loading.peers import LEASE, Peers, Row, replica_id
from gateway.loading.words import Words
from gateway.runtime.background import BackgroundTasks, until_next_tick
from gateway.runtime.board import Board
from gateway.store.backend import StoreAway
from gateway.store.documents import Document, Store
from gateway.triton.published import REPLICAS

_DOCUMENT = "gateways"
_READ_EVERY, _READ_ALONE_EVERY = 0.1, 0.5
_WRITE_EVERY, _WRITE_ALONE_EVERY = 0.5, 2.0
_ASK_EVERY = 0.03  # while waiting for the peers
_ALL_HAVE_WRITTEN_AFTER = 2.5  # once the store is back, or has lost its rows
_CALLS_ARE_KNOWN_AFTER = 1.5
_CAN_WAIT = {"at", "used_at", "calls"}  # a change of any other field is written at once


class Fleet:
    def __init__(self, store: Store | None, board: Board, ledger: Ledger) -> None:
        self.words = Words(store, board, ledger)
        self.peers = Peers(store.me if store else "")
        self.away = False
        self.draining: list[str] = []
        self.unloading: list[str] = []
        self.add_work: Callable[[Row], None] = lambda row: None
        self._store, self._board, self._ledger = store, board, ledger
        self._written: Row | None = None
        self._asked_at = self._heard_at = self._back_at = 0.0
        self._wants_room_lock = False
        self._turn = asyncio.Lock()
        self._background = BackgroundTasks()

    async def start(self) -> None:
        async def step() -> None:
            await asyncio.sleep(until_next_tick(_READ_EVERY if self.peers else _READ_ALONE_EVERY))
            await self._exchange(even_if_away=True)

        if self._store:
            await self._exchange()
            self._background.repeat("store", 0, step)

    async def leave(self) -> None:
        """So that the others need not wait until its row expires."""
        await self._background.close()
        if store := self._store:
            with contextlib.suppress(StoreAway):
                await store.update(_DOCUMENT, lambda rows, _: _without(rows, {store.me}), False)

    async def catch_up(self) -> None:
        """Stores what this gateway has to say, and reads what the others have said."""
        await self._exchange()

    async def hear_peers(self) -> None:
        """Returns once each has read this gateway's words, and has said what it is doing now."""
        self._asked_at = asked_at = monotonic()
        await self._exchange()
        while not (self.away or (self._knows_all() and self.peers.have_answered(asked_at))):
            await self._ask_again()
        self._heard_at = max(self._heard_at, asked_at)

    @property
    def calls_known_until(self) -> float:
        """The peers' rows count all their calls up to then."""
        lag = _CALLS_ARE_KNOWN_AFTER if self.peers and not self.away else 0
        return max(self._heard_at, monotonic() - lag)

    @contextlib.asynccontextmanager
    async def room_lock(self) -> AsyncIterator[None]:
        """Against the peers. Only one task of this gateway may ask for it at a time."""
        self._wants_room_lock = True
        try:
            await self._exchange()
            while not (self.away or self._has_room_lock()):
                await self._ask_again()
            yield
        finally:
            self._wants_room_lock = False
            await self._exchange()  # the same row shows what has been reserved meanwhile

    def _has_room_lock(self) -> bool:
        written = self._written and self._written.has_room_lock
        return self._knows_all() and bool(written or not self.peers)

    def _knows_all(self) -> bool:
        return not self._back_at or monotonic() > self._back_at + _ALL_HAVE_WRITTEN_AFTER

    async def _ask_again(self) -> None:
        await asyncio.sleep(random.uniform(0.5, 1.5) * _ASK_EVERY)
        await self._exchange()

    async def _exchange(self, even_if_away: bool = False) -> None:
        if not self._store or (self.away and not even_if_away):
            return
        async with self._turn:
            if self.away and not even_if_away:
                return
            try:
                await self._read_and_write(self._store)
            except StoreAway:
                self.away = True
            else:
                self.away = False

    async def _read_and_write(self, store: Store) -> None:
        rows = await store.read(_DOCUMENT, durable=False)
        if self.away or (self._written and store.me not in rows):
            self._back_at, self._written = monotonic(), None
        replicas = sorted(map(replica_id, self._board[REPLICAS]))
        self.peers.see(rows, replicas, monotonic())
        # The words come between a question and its answer, so that the answer vouches for them.
        answers = self.peers.questions()
        await self.words.exchange(store)
        if not self._is_due(self._row(replicas, answers)):
            return
        own = Row()

        def write(rows: Document, _: float) -> Document:
            nonlocal own
            self.peers.see(rows, replicas, monotonic())
            own = self._row(replicas, answers)
            if self.peers:
                self.add_work(own)
            return _without(rows, self._gone()) | {store.me: own.model_dump(exclude_defaults=True)}

        rows = await store.update(_DOCUMENT, write, durable=False)
        self.peers.see(rows, replicas, monotonic())
        self._written = own

    def _row(self, replicas: list[str], answers: dict[str, float]) -> Row:
        """Alone, it has only to show that it is there."""
        row, entries = Row(at=monotonic(), replicas=replicas), self._ledger.current
        if self.peers:
            row.asked_at, row.answers = self._asked_at, answers
            row.has_room_lock = self._wants_room_lock and not self.peers.have_room_lock()
            row.loading = [
                (replica_id(address), each)
                for address, name in entries.loading
                for each in sorted(entries.with_steps([name]))
            ]
            row.draining, row.unloading = self.draining.copy(), self.unloading.copy()
        return row

    def _is_due(self, row: Row) -> bool:
        period = _WRITE_EVERY if self.peers else _WRITE_ALONE_EVERY
        if not (last := self._written) or row.at > last.at + period:
            return True
        return row.model_dump(exclude=_CAN_WAIT) != last.model_dump(exclude=_CAN_WAIT)

    def _gone(self) -> set[str]:
        return self.peers.gone(monotonic() - LEASE) if self._knows_all() else set()


def _without(rows: Document, names: set[str]) -> Document:
    return {name: row for name, row in rows.items() if name not in names}
