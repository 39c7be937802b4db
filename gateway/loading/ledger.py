"""The coordinator's record of loads. Each edit goes on the board, and so outlasts the process."""

import contextlib
from collections.abc import Iterable, Iterator

from gateway.loading.published import HELD, LEDGER, Entries
from gateway.runtime.board import Board


class Ledger:
    def __init__(self, board: Board) -> None:
        self.held = board[HELD]
        self._board = board
        with self.edit() as entries:
            # The last coordinator may have died between a model's unload and its load.
            for address, name in entries.loading:
                board.put(HELD, address, self.held.get(address, {}) | {name: (True, 0.0)})
            entries.loading = []

    @property
    def current(self) -> Entries:
        return self._board.get(LEDGER)

    @contextlib.contextmanager
    def edit(self) -> Iterator[Entries]:
        """Never await inside it, or another edit would be lost."""
        yield (entries := self.current.copy())
        self._board.set(LEDGER, entries)

    def note(self, address: str, names: Iterable[str], loaded: bool, as_of: float) -> None:
        """A poll that began before a load or an unload does not undo it."""
        held = self.held.get(address, {})
        if new := {name: (loaded, as_of) for name in names if held.get(name, (0, 0))[1] <= as_of}:
            self._board.put(HELD, address, held | new)

    def forget_replicas(self, but: Iterable[str]) -> None:
        kept = set(but)
        for address in self.held.keys() - kept:
            self._board.put(HELD, address, None)
        if any(each.keys() - kept for each in self.current.failures.values()):
            with self.edit() as entries:
                left = {
                    name: {at: failure for at, failure in each.items() if at in kept}
                    for name, each in entries.failures.items()
                }
                entries.failures = {name: each for name, each in left.items() if each}

    @contextlib.contextmanager
    def reservation(self, address: str, name: str) -> Iterator[None]:
        """While the model is being loaded on the replica."""
        with self.edit() as entries:
            entries.loading.append((address, name))
        try:
            yield
        finally:
            with self.edit() as entries:
                entries.loading.remove((address, name))
