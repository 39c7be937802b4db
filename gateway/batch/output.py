"""The output file. It only ever grows by the next rows in order, so it is its own checkpoint."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from gateway.batch.rows import Row
from gateway.batch.state import State, state_path
from gateway.errors import SetupError

FIELDS = ("row", "outputs", "responses", "error", "code")
MOST_TRACKED = 4096  # rows ahead of the output whose sending the state can hold


class Job(NamedTuple):
    """What must be the same for a run to go on."""

    input: str
    model: str
    flags: str


_CHANGED = {
    "input": "the input has changed since {out} was begun",
    "model": "{out} was begun with the model {was}",
    "flags": "{out} was begun with other values of --keep, or of the flags for the file's format",
}


def _digest(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _is_error(line: bytes) -> bool:
    return line.endswith(b'"}\n')  # an answer ends with an object or a list


def _is_whole(line: bytes, start: bytes) -> bool:
    """Without parsing an answer, which may be large. A power cut can leave a hole of NULs."""
    is_framed = line.startswith(start) and line.endswith(b"}\n") and b"\0" not in line
    return is_framed and (not _is_error(line) or error_in(line) is not None)


def error_in(line: bytes) -> str | None:
    """The kept values before it may be numbers that no parser takes."""
    try:
        return str(orjson.loads(b"{" + line[line.rindex(b'"error":') :])["error"])
    except ValueError:
        return None


class Output:
    def __init__(self, path: Path, job: Job, version: str = "") -> None:
        """`version` is the model's, for an output that is not begun yet."""
        self.path, self.written, self.failed, self.held_bytes = path, 0, 0, 0
        self.first_error = b""
        self._held: dict[int, bytes] = {}  # lines that wait for earlier rows
        self._unsynced = False
        real = Path(os.path.realpath(path))
        with self._explained(), contextlib.ExitStack() as opened:
            if path.exists() and not path.is_file():
                raise SetupError(f"{path} is not a regular file; give a file's name as --out")
            if real.exists() and real.stat().st_size and not state_path(real).exists():
                raise self._not_ours()
            self._state = opened.enter_context(contextlib.closing(State(real)))
            self._begin(real, job, version)
            self._file = opened.enter_context(open(real, "ab", buffering=0))
            self._read_back(real)
            self._opened = opened.pop_all()
        self.version = str(self._state.fields.get("version", ""))
        self._settled: int = self._state.fields["settled"]  # each row up to here may have run
        self._sent = int(self._state.fields["sent"], 16)  # a bit for each row after that

    def _begin(self, real: Path, job: Job, version: str) -> None:
        before = self._state.fields
        has_rows = real.exists() and real.stat().st_size > 0
        if has_rows and not before:
            raise self._not_ours()
        has_sent = before.get("settled") or before.get("sent", "0") != "0"
        if not (has_rows or (real.exists() and has_sent)):
            self._state.save(**job._asdict(), version=version, first="", settled=0, sent="0")
            self._state.sync()
        for name, value in job._asdict().items():
            if (was := self._state.fields[name]) != value:
                why = _CHANGED[name].format(out=self.path, was=f'"{was}"')
                raise SetupError(f"{why}; to start again, remove it or give another --out")

    def _read_back(self, real: Path) -> None:
        size = 0
        with open(real, "rb") as file:
            for line in file:
                start = b'{"row":%d,' % (self.written + 1)
                if not line.endswith(b"\n") and start.startswith(line.rstrip(b"\0")[: len(start)]):
                    self._file.truncate(size)  # a kill or a full disk tore it
                    return
                same_first = self.written or _digest(line) == self._state.fields["first"]
                if not (same_first and _is_whole(line, start)):
                    raise SetupError(
                        f"line {self.written + 1} of {self.path} is not as this command wrote it; "
                        "to start again, remove the file or give another --out"
                    )
                self._count(line)
                size += len(line)

    def _count(self, line: bytes) -> None:
        self.written += 1
        if _is_error(line):
            self.failed += 1
            self.first_error = self.first_error or line

    def add(self, rows: list[Row], answers: list[dict[str, Any]]) -> None:
        for row, answer in zip(rows, answers, strict=True):
            fields = {"row": row.number, **row.kept, **answer}
            # Copied, since orjson's own buffer is far larger than a short line.
            line = self._held[row.number] = b"%b\n" % orjson.dumps(fields)
            self.held_bytes += len(line)
        lines: list[bytes] = []
        while self.written + len(lines) + 1 in self._held:
            lines.append(self._held.pop(self.written + len(lines) + 1))
        if not lines:
            return
        data = memoryview(b"".join(lines))
        self.held_bytes -= len(data)
        with self._explained():
            if not self.written:
                self._state.save(first=_digest(lines[0]))
                self._state.sync()
            while data:
                data = data[self._file.write(data) :]
        for line in lines:
            self._count(line)

    def may_have_run(self, number: int) -> bool:
        return number <= self._settled or bool(self._sent >> (number - self._settled - 1) & 1)

    async def note_sent(self, number: int, sent: bool) -> None:
        """For a model with retry: false. It returns once the note is on the disk."""
        passed = max(self.written - self._settled, 0)
        self._settled += passed
        bit = 1 << (number - self._settled - 1)
        self._sent = self._sent >> passed & ~bit | bit * sent
        self._unsynced = True
        with self._explained():
            self._state.save(settled=self._settled, sent=f"{self._sent:x}")
            if sent:
                await asyncio.sleep(0)  # so that the rows that start together share one wait
                if self._unsynced:
                    self._unsynced = False
                    self._state.sync()

    def close(self) -> None:
        with self._explained(), self._opened:
            os.fsync(self._file.fileno())

    def _not_ours(self) -> SetupError:
        return SetupError(
            f"{self.path} exists, and no {state_path(self.path).name} shows that this command "
            "wrote it; remove it, or give another --out"
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"cannot write {self.path}: {error.strerror}; "
                "once that is mended, run the same command again"
            ) from None
