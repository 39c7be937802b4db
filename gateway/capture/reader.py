"""Finds records in a folder that gateways may be writing. It changes nothing there."""

import contextlib
import math
import os
import shutil
import sqlite3
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from gateway.capture import schema
from gateway.capture.folder import JOURNAL, list_files
from gateway.capture.messages import unpack_replies, unpack_requests
from gateway.capture.schema import Flag, Row
from gateway.errors import SetupError
from gateway.tensors.tensor import Reply, Request

_OPEN_FILES = 64
_ROWS_AT_ONCE = 10_000  # between two such reads, the writer gets its turn
_TYPES = tuple(Row.__annotations__.values())
_OPENAI_PREFIXES = "chatcmpl-", "cmpl-"
_LAST_TIME = 2**37  # in the year 6325
# What a damaged file can raise. SQLite's message may quote bytes that are not UTF-8.
_DAMAGE = sqlite3.Error, ValueError, MemoryError


@dataclass(frozen=True, slots=True)
class Filter:
    id: str | None = None
    model: str | None = None  # or the alias
    tenant: str | None = None
    since: float | None = None


@dataclass(frozen=True, slots=True)
class Record:
    row: Row
    requests: list[Request]  # one for each piece. None, if it was refused before it was decoded
    replies: list[Reply]


class Place(NamedTuple):
    file: int
    row: int


class Reader:
    """What it has selected is in the table `chosen`, which SQLite moves to disk as it grows."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        try:
            self._paths = [file.path for file in list_files(folder.absolute())]
        except OSError as error:
            raise SetupError(
                f"cannot read the folder {folder}: {error.strerror}; give the gateway's "
                "capture.dir, and run this as the gateway's user"
            ) from None
        self.damaged: set[int] = set()
        self.index = sqlite3.connect("")
        self.index.execute(
            "CREATE TABLE chosen (file, row, time, named, tenant, model, version, sequence, step, "
            "sent, flags, status, code)"
        )
        self._warn = warn
        self._open = OrderedDict[int, sqlite3.Connection]()
        self._copies: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for database in (self.index, *self._open.values()):
            database.close()
        if self._copies:
            self._copies.cleanup()

    def select(self, wanted: Filter, all_steps: bool = False) -> None:
        """With `all_steps`, also the steps that have another id. They are not `named`."""
        values: dict[str, Any] = {"model": wanted.model, "tenant": wanted.tenant, "after": 0}
        values |= {"since": wanted.since, "id": wanted.id, "bare": _without_prefix(wanted.id or "")}
        has_id = "(id IN (:id, :bare) OR (body_id = :id AND body_id > ''))"
        named = "1" if wanted.id is None else has_id
        conditions = [f"({named} OR sequence > '')" if all_steps else named]
        conditions += [":model IN (model, alias)"] * (wanted.model is not None)
        conditions += ["tenant = :tenant"] * (wanted.tenant is not None)
        conditions += ["time >= :since"] * (wanted.since is not None)
        # The plus keeps SQLite from going by the row's number where an index would do.
        after = "+rowid" if wanted.id is not None and not all_steps else "rowid"
        query = (
            f"SELECT rowid, time, {named}, tenant, model, version, sequence, step, sent, flags, "
            f"status, code FROM requests WHERE {' AND '.join(conditions)} AND {after} > :after "
            f"ORDER BY {after} LIMIT {_ROWS_AT_ONCE}"
        )
        self.index.execute("DELETE FROM chosen")
        for file in range(len(self._paths)):
            values["after"] = 0
            while rows := self._ask(file, query, values):
                self.index.executemany(f"INSERT INTO chosen VALUES ({file}{', ?' * 12})", rows)
                if len(rows) < _ROWS_AT_ONCE:
                    break
                values["after"] = rows[-1][0]

    def places(self, condition: str = "1") -> Iterator[Place]:
        """In the order of arrival."""
        query = f"SELECT file, row FROM chosen WHERE {condition} ORDER BY time, file, row"
        return map(Place._make, self.index.execute(query))

    def read(self, place: Place) -> Record | None:
        """None if it is damaged, or has been removed since."""
        query = f"SELECT {', '.join(Row._fields)}, checksum FROM requests WHERE rowid = ?"
        for *values, checksum in self._ask(place.file, query, [place.row]):
            try:
                return _record(Row(*values), checksum)
            except ValueError as error:
                self._note_damage(place.file, error)
        return None

    def _ask(self, file: int, query: str, values: Sequence[Any] | dict[str, Any]) -> list[Any]:
        """Gives the rows that came before any damage."""
        rows: list[Any] = []
        try:
            try:
                self._ask_once(file, query, values, rows)
            except sqlite3.OperationalError as error:
                if getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_READONLY_ROLLBACK:
                    raise
                self._recover(file)
                self._ask_once(file, query, values, rows)
        except FileNotFoundError:
            pass  # it has been swept
        except OSError as error:
            raise SetupError(
                f"cannot read {self._paths[file]}: {error.strerror}; run this as the gateway's user"
            ) from None
        except _DAMAGE as error:
            if os.path.exists(self._paths[file]):
                self._note_damage(file, error)
        return rows

    def _ask_once(self, file: int, query: str, values: Any, rows: list[Any]) -> None:
        if database := self._open.get(file) or self._connect(file):
            self._open.move_to_end(file)
            rows.extend(database.execute(query, values))

    def _connect(self, file: int) -> sqlite3.Connection | None:
        """None for a file that its writer has only just made."""
        path = Path(self._paths[file])
        path.open("rb").close()  # SQLite would not say why it cannot
        with contextlib.ExitStack() as undo:
            database = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
            undo.callback(database.close)
            query = "SELECT * FROM pragma_page_count, pragma_application_id, pragma_user_version"
            pages, application, version = database.execute(query).fetchone()
            if not pages:
                return None
            if application != schema.APPLICATION_ID or version < 1:
                raise ValueError("it is no capture file")
            if version > schema.VERSION:
                raise SetupError(
                    f"{path} has the format version {version}, and this release reads up to "
                    f"{schema.VERSION}; upgrade triton-gateway"
                )
            undo.pop_all()
        if len(self._open) >= _OPEN_FILES:
            self._open.popitem(last=False)[1].close()
        self._open[file] = database
        return database

    def _recover(self, file: int) -> None:
        """Rolls an unfinished write back, in a copy: its writer may be alive on another host."""
        if database := self._open.pop(file, None):
            database.close()
        self._copies = self._copies or tempfile.TemporaryDirectory(prefix="gateway-capture-")
        path = self._paths[file]
        copy = os.path.join(self._copies.name, os.path.basename(path))
        with contextlib.suppress(FileNotFoundError):  # the write has ended meanwhile
            shutil.copyfile(path + JOURNAL, copy + JOURNAL)
        shutil.copyfile(path, copy)
        with contextlib.closing(sqlite3.connect(copy)) as database:
            database.execute("PRAGMA user_version").fetchall()
        self._paths[file] = copy

    def _note_damage(self, file: int, error: Exception) -> None:
        if file not in self.damaged:
            self.damaged.add(file)
            name = os.path.basename(self._paths[file])
            self._warn(f"some records of {name} cannot be read: {str(error)[:100]!a}")


def _record(row: Row, checksum: object) -> Record:
    if tuple(map(type, row)) != _TYPES or next(schema.checksums([row])) != checksum:
        raise ValueError("a record is damaged")
    if not (0 <= row.time < _LAST_TIME and math.isfinite(row.ms + row.triton_ms)):
        raise ValueError("a record's time is damaged")
    requests, replies = unpack_requests(row.requests), unpack_replies(row.responses, row.version)
    if row.flags & Flag.PIECES and replies and len(replies) != len(requests):
        raise ValueError("a record's pieces are damaged")
    return Record(row, requests, replies)


def _without_prefix(given: str) -> str:
    """The id in an OpenAI reply is the request's, after a prefix."""
    return next((given[len(p) :] for p in _OPENAI_PREFIXES if given.startswith(p)), given)
