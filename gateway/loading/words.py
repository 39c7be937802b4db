"""The last word on whether each model is to be loaded, which gateways share through the store.

A word is stored before it is acted on. So a gateway that reads Triton's index first, and the words
second, never undoes another's work. Of two words the later one wins, so each gateway can bring a
store that has lost data up to date.
"""

import heapq
from collections.abc import Callable, Mapping
from time import time
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from gateway.loading.ledger import Ledger
from gateway.runtime.board import Board, Value
from gateway.store.documents import Document, Store

MAX_WORDS = 10_000
LOADS = "loads"  # the name of the document


class Word(NamedTuple):
    at: Annotated[float, Field(allow_inf_nan=False)]
    wanted: bool | None  # None takes the last word back


WORDS = Value("words", dict[str, Word]())
_STORED = TypeAdapter(dict[str, Word])


def latest(one: Mapping[str, Word], other: Mapping[str, Word]) -> dict[str, Word]:
    """The same in either order. Past the limit, the words that were taken back go first."""
    words = dict(one)
    for name, word in other.items():
        words[name] = max(word, words.get(name, word), key=lambda w: (w.at, str(w.wanted)))
    excess = len(words) - MAX_WORDS
    for name in heapq.nsmallest(excess, words, lambda n: (words[n][1] is not None, words[n][0], n)):
        del words[name]
    return words


class Words:
    def __init__(self, store: Store | None, board: Board, ledger: Ledger) -> None:
        self.on_news: list[Callable[[str, bool | None], None]] = []  # another gateway has spoken
        self._store, self._board, self._ledger = store, board, ledger

    def say(self, name: str, wanted: bool | None) -> None:
        self._take({name: wanted})
        if self._store:
            known = self._board.get(WORDS)
            # Later than the word that it replaces, even if that gateway's clock is ahead.
            at = max(time(), known[name].at + 0.001 if name in known else 0)
            self._board.set(WORDS, latest(known, {name: Word(at, wanted)}))

    async def exchange(self, store: Store) -> None:
        merged = dict[str, Word]()

        def merge(document: Document, _: float) -> Document:
            nonlocal merged
            try:
                merged = latest(_STORED.validate_python(document), self._board.get(WORDS))
            except ValidationError:
                raise store.damaged(LOADS) from None
            return merged

        await store.update(LOADS, merge)
        if merged != (known := self._board.get(WORDS)):
            self._board.set(WORDS, merged := latest(merged, known))
            news = {name: word.wanted for name, word in merged.items() if word != known.get(name)}
            self._take(news)
            for name, wanted in news.items():
                for follow in self.on_news:
                    follow(name, wanted)

    def _take(self, news: Mapping[str, bool | None]) -> None:
        with self._ledger.edit() as entries:
            merged = {**entries.wanted, **news}
            entries.wanted = {name: each for name, each in merged.items() if each is not None}
