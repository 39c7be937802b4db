"""Writes one worker's rows into files that nobody else writes. Its methods wait for the disk."""

import contextlib
import os
import sqlite3
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from operator import add
from pathlib import Path

from gateway.capture import schema
from gateway.capture.folder import create_file, remove_file, sweep
from gateway.capture.schema import Row
from gateway.config.capture import Capture

# Files go whole, so each holds a small part of the allowed size and age.
_PARTS = 32
_LARGEST_FILE = 32 * 2**20  # one that has no index yet is searched row by row
_EMPTY_FILE = 24 * 1024  # with its indexes and its journal
# Each call into SQLite must win the GIL back from the event loop, so a statement has many rows.
_ROWS_AT_ONCE = 128
_WAIT_FOR_READERS = 0.2  # seconds. After that, a new file is begun
# Without spilling, readers are locked out only for the commit itself.
_PRAGMAS = "PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY; PRAGMA cache_spill = OFF"


class Writer:
    def __init__(self) -> None:
        self._path: Path | None = None
        self._settings = Capture()
        self._size, self._oldest, self._newest = 0, 0.0, 0.0

    def write(self, rows: deque[Row], settings: Capture, workers: int) -> None:
        """Takes each row out of `rows` once it is on disk. Raises OSError or sqlite3.Error."""
        limit = min(settings.max_bytes // max(_PARTS, 16 * workers), _LARGEST_FILE)
        span = settings.keep_ms / 1000 / _PARTS
        while rows:
            size, ended = schema.size_of(rows[0]), _ended(rows[0])
            fits = self._size + size <= limit and abs(ended - self._oldest) < span
            if is_new := not (self._path and fits and settings == self._settings):
                self.finish()
                # Room for the file of each worker, since they look only when they begin one.
                # Rows of an awkward size leave half of each page empty.
                room = workers * (2 * max(limit, size) + _EMPTY_FILE)
                sweep(settings, min(room, settings.max_bytes // 2))
                self._begin(settings, ended)
            try:
                self._append(rows, limit, is_new)
            except (OSError, sqlite3.Error):
                # An older file may have been removed, or locked by a reader that stands still.
                path, self._path = self._path, None
                if is_new and path:
                    remove_file(path)
                    raise

    def finish(self) -> None:
        """A file that this fails for, or never runs for, is only slower to search."""
        if self._path:
            with contextlib.suppress(OSError, sqlite3.Error), self._transaction(schema.INDEX):
                pass
        self._path = None

    def _begin(self, settings: Capture, oldest: float) -> None:
        assert settings.dir
        self._path = create_file(settings.dir.absolute(), oldest)
        self._settings, self._size, self._oldest = settings, 0, oldest

    def _append(self, rows: deque[Row], limit: int, is_new: bool) -> None:
        count, room = 0, limit - self._size
        for size in map(schema.size_of, rows):
            if (room := room - size) < 0 and count:
                break
            count += 1
        self._newest = _ended(rows[count - 1])
        width, taken = len(Row._fields) + 1, islice(rows, count)
        marks = f"({','.join('?' * width)})"
        with self._transaction(schema.CREATE if is_new else "") as database:
            most = database.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width
            while some := list(islice(taken, min(most, _ROWS_AT_ONCE))):
                values = [*chain.from_iterable(map(add, some, zip(schema.checksums(some))))]
                insert = f"INSERT INTO requests VALUES {','.join([marks] * len(some))}"
                database.execute(insert, values)
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ((size,),) = database.execute(query)
        self._size = size if count == len(rows) else limit
        for _ in range(count):
            rows.popleft()

    @contextlib.contextmanager
    def _transaction(self, first: str) -> Iterator[sqlite3.Connection]:
        """The file is not kept open, or it would keep its space after it has been removed."""
        assert self._path
        uri = f"{self._path.as_uri()}?mode=rw"
        database = sqlite3.connect(uri, _WAIT_FOR_READERS, isolation_level=None, uri=True)
        with contextlib.closing(database):
            database.executescript(f"{_PRAGMAS}; BEGIN IMMEDIATE; {first}")
            yield database
            database.execute("COMMIT")
        with contextlib.suppress(OSError):  # the sweep goes by this time
            os.utime(self._path, (self._newest, self._newest))


def _ended(row: Row) -> float:
    return row.time + row.ms / 1000
