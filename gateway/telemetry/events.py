"""The status page's recent events, in a bounded log that all of a gateway's processes share."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import orjson

from gateway.runtime.state_dir import SharedStateDir

Kind = Literal["health", "ejection", "restart", "load", "reload"]

_MAX_FILE_BYTES = 256 * 1024  # there are two files, with about 2,000 events in each
_MAX_DETAIL = 500


class Event(NamedTuple):
    at: float  # on the wall clock
    kind: Kind
    text: str  # any tenant may read it; if there is a model, it follows the model's name
    detail: str  # may quote an error or name any model, so not every tenant may read it
    warning: bool
    model: str
    version: str
    replica: str


class EventLog:
    """Each event is one appended line, so writers need no lock. A full file replaces the older."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._parsed: dict[bytes, Event] = {}
        self._stamp: object = None

    @contextlib.contextmanager
    def kept_in(self, state_dir: SharedStateDir) -> Iterator[None]:
        """Outside this block, events are dropped."""
        self._folder = state_dir.folder
        try:
            yield
        finally:
            self._folder = None

    def add(
        self,
        kind: Kind,
        text: str,
        detail: str = "",
        *,
        warning: bool = False,
        model: str = "",
        version: str = "",
        replica: str = "",
    ) -> None:
        if not (folder := self._folder):
            return
        detail = detail[:_MAX_DETAIL].encode(errors="replace").decode()
        line = orjson.dumps([time.time(), kind, text, detail, warning, model, version, replica])
        path = folder / "events"
        # A full disk must not stop the restart or the reload that is being reported.
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(b"\n" + line)
            # The file at this path is a new one if another process has just moved ours.
            if file.tell() > _MAX_FILE_BYTES and path.stat().st_size > _MAX_FILE_BYTES:
                path.replace(folder / "events-before")

    def read(self) -> list[Event]:
        """The oldest first."""
        paths = [self._folder / name for name in ("events-before", "events") if self._folder]
        if (stamp := [_stamp(path) for path in paths]) != self._stamp:
            known, self._parsed, self._stamp = self._parsed, {}, stamp
            for path in paths:
                with contextlib.suppress(FileNotFoundError):
                    for line in path.read_bytes().split(b"\n"):
                        if event := known.get(line) or _parse(line):
                            self._parsed[line] = event
        return list(self._parsed.values())


def _stamp(path: Path) -> object:
    with contextlib.suppress(FileNotFoundError):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def _parse(line: bytes) -> Event | None:
    try:
        return Event(*orjson.loads(line))
    except orjson.JSONDecodeError:  # it is empty, or half written
        return None


events = EventLog()
