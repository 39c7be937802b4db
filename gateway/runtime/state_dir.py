"""The folder through which one gateway's workers share what they know."""

import contextlib
import fcntl
import hashlib
import os
import random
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
from gateway.runtime.locks import try_flock


class SharedStateDir:
    """Every process that uses the folder holds a shared lock on it. An unlocked one is stale."""

    def __init__(self, name: str | None = None) -> None:
        """With no `name`, all workers of one gunicorn or uvicorn server get the same folder."""
        base = Path(tempfile.gettempdir(), f"triton-gateway-{os.getuid()}")
        self.folder = base / (name or _name_shared_by_workers())
        self._files: dict[str, int] = {}
        self._written: dict[str, bytes] = {}
        self._seen: dict[str, tuple[bytes, Any]] = {}
        self._revision = self._own_revision = b""
        try:
            base.mkdir(mode=0o700, exist_ok=True)
            if base.lstat().st_uid != os.getuid():
                raise PermissionError(0, "another user owns it")
            self._base_lock = os.open(base, os.O_RDONLY)
            fcntl.flock(self._base_lock, fcntl.LOCK_EX)
            _remove_unused(base)
            self.folder.mkdir(exist_ok=True)
            self._in_use_lock = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._in_use_lock, fcntl.LOCK_SH)
            fcntl.flock(self._base_lock, fcntl.LOCK_UN)
        except OSError as error:
            raise SetupError(f"cannot use {base}: {error.strerror}; set TMPDIR") from None

    def close(self) -> None:
        for fd in (*self._files.values(), self._in_use_lock):
            os.close(fd)
        fcntl.flock(self._base_lock, fcntl.LOCK_EX)
        _remove_unused(self.folder.parent)
        os.close(self._base_lock)

    def path(self, kind: str, *key: str) -> Path:
        """The file for `key`. The key is hashed, so it may hold any text."""
        return self.folder / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"

    def first_time(self, *key: str) -> bool:
        """True only for the first call with this key, across all workers."""
        try:
            self.path("said", *key).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def has_happened(self, *key: str) -> bool:
        """Whether any worker has called `first_time` with this key."""
        return self.path("said", *key).exists()

    def try_lock(self, name: str) -> bool:
        """Takes a lock that is held until this process ends."""
        return try_flock(self._open(name))

    def write(self, name: str, value: object) -> None:
        """Overwrites the file in place, because a rename can block on the disk.

        A checksum lets readers detect a half-written value.
        """
        text = orjson.dumps(value)
        if self._written.get(name) != text:
            os.pwrite(self._open(name), b"%08x%b\n" % (zlib.crc32(text), text), 0)
            self._written[name] = text
            self.revision()
            self._own_revision = random.randbytes(8)
            os.pwrite(self._open("revision"), self._own_revision, 0)

    def revision(self) -> bytes:
        """Changes when another process writes a new value. A write in the same instant may hide."""
        if (found := os.pread(self._open("revision"), 8, 0)) != self._own_revision:
            self._revision = found
        return self._revision

    def read(self, name: str) -> Any:
        """The last complete value written, or None. An unchanged value is the same object."""
        with contextlib.suppress(FileNotFoundError), open(f"{self.folder}/{name}", "rb") as file:
            line = file.readline()[:-1]
            known = self._seen.get(name, (b"", None))[0]
            if line != known and line[:8] == b"%08x" % zlib.crc32(line[8:]):
                self._seen[name] = line, orjson.loads(line[8:])
        return self._seen.get(name, (b"", None))[1]

    def write_worker_report(self, report: object, kind: str = "worker") -> None:
        self.write(f"{kind}-{os.getpid()}", report)

    def worker_reports(self, kind: str = "worker") -> dict[int, Any]:
        reports = {}
        for name in os.listdir(self.folder):
            if name.startswith(f"{kind}-"):
                pid = int(name.removeprefix(f"{kind}-"))
                if pid != os.getpid() and not psutil.pid_exists(pid):
                    (self.folder / name).unlink(missing_ok=True)
                    self._seen.pop(name, None)
                elif (report := self.read(name)) is not None:
                    reports[pid] = report
        return reports

    def _open(self, name: str) -> int:
        if name not in self._files:
            self._files[name] = os.open(self.folder / name, os.O_CREAT | os.O_RDWR, 0o600)
        return self._files[name]


def private_name() -> str:
    return os.urandom(8).hex()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If this process is killed, the next gateway or Triton removes it."""
    with contextlib.closing(SharedStateDir(private_name())) as state_dir:
        yield state_dir.folder


def _name_shared_by_workers() -> str:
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
