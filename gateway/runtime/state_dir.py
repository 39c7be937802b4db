"""The folder through which one gateway's workers share what they know."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
import psutil

from gateway.errors import SetupError


class SharedStateDir:
    """Each member holds a shared lock on the folder, so one without locks is left over."""

    def __init__(self, name: str | None = None) -> None:
        """Without a name, finds the one for all workers of this gunicorn or uvicorn."""
        base = Path(tempfile.gettempdir(), f"triton-gateway-{os.getuid()}")
        self.folder = base / (name or _family_name())
        self._files: dict[str, int] = {}
        self._posted: dict[str, bytes] = {}
        self._seen: dict[str, tuple[bytes, Any]] = {}
        try:
            base.mkdir(mode=0o700, exist_ok=True)
            if base.lstat().st_uid != os.getuid():
                raise PermissionError(0, "another user owns it")
            self._door = os.open(base, os.O_RDONLY)
            fcntl.flock(self._door, fcntl.LOCK_EX)
            _remove_unused(base)
            self.folder.mkdir(exist_ok=True)
            self._membership = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._membership, fcntl.LOCK_SH)
            fcntl.flock(self._door, fcntl.LOCK_UN)
        except OSError as error:
            raise SetupError(f"cannot use {base}: {error.strerror}; set TMPDIR") from None

    def close(self) -> None:
        for fd in (*self._files.values(), self._membership):
            os.close(fd)
        fcntl.flock(self._door, fcntl.LOCK_EX)
        _remove_unused(self.folder.parent)
        os.close(self._door)

    def path(self, kind: str, *key: str) -> Path:
        """A file for a key that may hold any text."""
        return self.folder / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"

    def first_time(self, *key: str) -> bool:
        """True for one worker, once."""
        try:
            self.path("said", *key).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def try_lock(self, name: str) -> bool:
        """Takes a lock that is held until this process ends."""
        try:
            fcntl.flock(self._open(name), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def post(self, name: str, note: object) -> None:
        """Written in place, as a rename can wait for the disk; a checksum shows torn reads."""
        text = orjson.dumps(note)
        if self._posted.get(name) != text:
            os.pwrite(self._open(name), b"%08x%b\n" % (zlib.crc32(text), text), 0)
            self._posted[name] = text

    def read(self, name: str) -> Any:
        """The latest whole note of that name: the same object for as long as it is unchanged."""
        with contextlib.suppress(FileNotFoundError), open(self.folder / name, "rb") as file:
            line = file.readline()[:-1]
            known = self._seen.get(name, (b"", None))[0]
            if line != known and line[:8] == b"%08x" % zlib.crc32(line[8:]):
                self._seen[name] = line, orjson.loads(line[8:])
        return self._seen.get(name, (b"", None))[1]

    def write_worker_report(self, note: object) -> None:
        self.post(f"worker-{os.getpid()}", note)

    def worker_reports(self) -> dict[int, Any]:
        notes = {}
        for name in os.listdir(self.folder):
            if name.startswith("worker-"):
                pid = int(name.removeprefix("worker-"))
                if not psutil.pid_exists(pid):
                    (self.folder / name).unlink(missing_ok=True)
                    self._seen.pop(name, None)
                elif (note := self.read(name)) is not None:
                    notes[pid] = note
        return notes

    def _open(self, name: str) -> int:
        if name not in self._files:
            self._files[name] = os.open(self.folder / name, os.O_CREAT | os.O_RDWR, 0o600)
        return self._files[name]


def private_name() -> str:
    return os.urandom(8).hex()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """If its owner is killed, the next gateway or Triton to start removes it."""
    with contextlib.closing(SharedStateDir(private_name())) as state_dir:
        yield state_dir.folder


def _family_name() -> str:
    """Workers of one server have the same parent, command line and settings."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith("GATEWAY_"))
    return hashlib.sha256(repr((os.getppid(), sys.argv, variables)).encode()).hexdigest()[:16]


def _remove_unused(base: Path) -> None:
    for folder in base.iterdir():
        with contextlib.suppress(OSError):
            fd = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(fd)
