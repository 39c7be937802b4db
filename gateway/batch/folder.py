"""A folder, in which each file is one input."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from gateway.batch.rows import MOST_ROW_BYTES, BadRow, Row
from gateway.batch.target import Target
from gateway.errors import SetupError, quoted

_LEFT_BY_WINDOWS = ("Thumbs.db", "desktop.ini")


class Folder:
    def __init__(self, path: Path, target: Target) -> None:
        if (count := len(target.required or target.inputs)) != 1:
            raise SetupError(
                f"model {quoted(target.name)} takes {count} inputs, and a file fills one; "
                "write the rows in a .jsonl file"
            )
        self.path, self.total, digest = path, 0, hashlib.sha256()
        self._list = sqlite3.connect("")  # on disk, so that a million names can be sorted
        try:
            self._list.execute("create table files (name blob primary key, stamp) without rowid")
            self._list.executemany("insert into files values (?, ?)", self._walk(path))
        except sqlite3.Error as error:
            raise SetupError(f"cannot list {path} ({error}); make room in TMPDIR") from None
        for entry in self._list.execute("select * from files order by name"):
            digest.update(repr(entry).encode())
            self.total += 1
        self.fingerprint = digest.hexdigest()

    def _walk(self, folder: Path) -> Iterator[tuple[bytes, str]]:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _LEFT_BY_WINDOWS:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    yield from self._walk(Path(entry))
                else:
                    yield os.fsencode(Path(entry).relative_to(self.path)), _stamp(Path(entry))

    def rows(self, skip: int) -> Iterator[Row]:
        listed = self._list.execute("select * from files order by name limit -1 offset ?", [skip])
        for number, (name, stamp) in enumerate(listed, skip + 1):
            row = Row(number, {"file": name.decode(errors="backslashreplace")})
            path = self.path / os.fsdecode(name)
            try:
                if not path.is_file():
                    row.fault = BadRow("this is not a file, nor a link to one; move it away")
                elif path.stat().st_size > MOST_ROW_BYTES:
                    row.fault = BadRow(f"this file is over {MOST_ROW_BYTES >> 20} MiB; divide it")
                else:
                    row.file = path.read_bytes()
            except OSError as error:
                row.fault = BadRow(f"cannot read this file: {error.strerror}")
            if _stamp(path) != stamp:
                raise SetupError(
                    f"{path} changed during the run; give another --out to start again"
                )
            yield row

    def check_unchanged(self) -> None:
        """Each file is checked as it is read."""


def _stamp(path: Path) -> str:
    try:
        stat = path.stat()
    except OSError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns}"
