"""The last word on whether each model is to be loaded, which gateways share through the store.

A word is stored before it is acted on. So a gateway that reads Triton's index first, and the words
second, never undoes another's work. Of two words the later one wins, so each gateway can bring a
store that has lost data up to date.
"""

import contextlib
import dataclasses
import heapq
from collections.abc import Callable, Mapping
from pathlib import Path
from time import time
from typing import NamedTuple

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from gateway.loading.ledger import Ledger
from gateway.runtime.board import Board, Table
from gateway.store.backend import StoreAway
from gateway.store.documents import Document, Store, open_store

MAX_WORDS = 10_000
LOADS = "loads"  # the name of the document


@dataclasses.dataclass(frozen=True, slots=True)
class Word:
    at: FiniteFloat
    wanted: bool | None  # None takes the last word back
    by: str = ""  # that gateway sees to its own replicas
    dependents: bool = False  # of the last unload
    unloaded_at: FiniteFloat = 0.0  # so that a load which follows at once does not hide an unload


class News(NamedTuple):
    name: str
    word: Word
    is_live: bool  # it was said while this gateway was running
    was_unloaded: bool  # since the word before


WORDS = Table[str, Word]("words")
_STORED = TypeAdapter(dict[str, Word])


def latest(one: Mapping[str, Word], other: Mapping[str, Word]) -> dict[str, Word]:
    """The same in either order. Past the limit, the words that were taken back go first."""
    words = dict(one)
    for name, word in other.items():
        if (known := words.setdefault(name, word)) != word:
            words[name] = max(word, known, key=lambda each: (each.at, repr(each)))

    def worth(name: str) -> tuple[bool, float, str]:
        return words[name].wanted is not None, words[name].at, name

    for name in heapq.nsmallest(len(words) - MAX_WORDS, words, worth):
        del words[name]
    return words


async def unloaded_models(place: Path | str | None) -> frozenset[str]:
    """For a Triton that is about to start. None are known if the store is away."""
    if store := open_store(place, Board(), quiet=True):
        async with contextlib.aclosing(store):
            with contextlib.suppress(StoreAway, ValidationError):
                words = _STORED.validate_python(await store.read(LOADS))
                return frozenset(name for name, word in words.items() if word.wanted is False)
    return frozenset()


class Words:
    def __init__(self, store: Store | None, board: Board, ledger: Ledger) -> None:
        self.on_news: list[Callable[[News], None]] = []  # another gateway has spoken
        self._store, self._board, self._ledger = store, board, ledger
        self._same_as: Document | None = None  # the stored document, while it holds all our words
        self._has_read = bool(board[WORDS])  # the last coordinator has

    def say(
        self, name: str, wanted: bool | None, dependents: bool | None = None, unloaded: bool = False
    ) -> None:
        self._take({name: wanted})
        if self._store:
            last = self._board[WORDS].get(name, Word(0, None))
            at = max(time(), last.at + 0.001)  # even if the other gateway's clock is ahead
            dependents = last.dependents if dependents is None else dependents
            word = Word(
                at, wanted, self._store.me, dependents, at if unloaded else last.unloaded_at
            )
            self._board.put(WORDS, name, word)
            self._same_as = None

    async def exchange(self, store: Store) -> None:
        if self._same_as is not None and await store.read(LOADS) is self._same_as:
            return
        merged, self._same_as = dict[str, Word](), None

        def merge(document: Document, _: float) -> Document:
            nonlocal merged
            try:
                merged = latest(_STORED.validate_python(document), self._board[WORDS])
            except ValidationError:
                raise store.damaged(LOADS) from None
            stored: Document = _STORED.dump_python(merged, exclude_defaults=True)
            return stored

        written = await store.update(LOADS, merge)
        self._follow(latest(merged, self._board[WORDS]))
        if (found := await store.read(LOADS)) == written and merged == self._board[WORDS]:
            self._same_as = found

    def _follow(self, words: dict[str, Word]) -> None:
        news, is_live, self._has_read = [], self._has_read, True
        for name, word in words.items():
            if word != (last := self._board[WORDS].get(name, Word(0, None))):
                news.append(News(name, word, is_live, word.unloaded_at > last.unloaded_at))
        self._board.put_all(WORDS, words)
        self._take({each.name: each.word.wanted for each in news})
        for each in news:
            for follow in self.on_news:
                follow(each)

    def _take(self, news: Mapping[str, bool | None]) -> None:
        with self._ledger.edit() as entries:
            merged = {**entries.wanted, **news}
            entries.wanted = {name: each for name, each in merged.items() if each is not None}
