"""Things that happen once for a whole gateway, whichever worker meets them first."""

import contextlib
from collections.abc import Callable

from gateway.errors import Unavailable
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Board, Table
from gateway.runtime.link import Link
from gateway.runtime.messages import Method

Note = tuple[str, str]

NOTES = Table[Note, bool]("notes")
ADD_NOTE = Method[[Note], bool]("add note")
_MAX_NOTES = 4096  # the oldest is forgotten


class Notes:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._unconfirmed: set[Note] = set()
        self._background = BackgroundTasks()

    def __contains__(self, note: Note) -> bool:
        return note in self._unconfirmed or note in self._link.board[NOTES]

    def add(self, note: Note, if_first: Callable[[], None]) -> None:
        async def add() -> None:
            with contextlib.suppress(Unavailable):
                first = await self._link.ask(ADD_NOTE, note)
                self._unconfirmed.remove(note)
                if not first:
                    return
            if_first()

        if note not in self:
            self._unconfirmed.add(note)
            self._background.start(add())


def add_note(board: Board, note: Note) -> bool:
    """In the coordinator. Returns whether the note is new."""
    is_new = note not in board[NOTES]
    board.put(NOTES, note, True)
    if len(board[NOTES]) > _MAX_NOTES:
        board.put(NOTES, next(iter(board[NOTES])), None)
    return is_new
