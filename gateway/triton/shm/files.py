"""The gateway's files in /dev/shm, and how to tell an orphan from a live one.

An owner holds a lock on its file for as long as it lives. Process ids cannot identify owners,
because they repeat across containers that share /dev/shm.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path("/dev/shm")
_PREFIX = "triton-gateway-"
# Triton lets no client register a file whose name begins so. That protects the Python backend's
# own regions, and would shut out the gateway's.
_BACKEND_PREFIX = "triton_python_backend_shm_region_"


@functools.cache
def local_prefix() -> str:
    """The prefix of the gateway's file names. It is unique to this /dev/shm.

    One Triton may also hold regions from another /dev/shm, and the prefix tells them apart.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    tag = hashlib.sha256(f"{boot}{FOLDER.stat().st_dev}".encode()).hexdigest()[:8]
    return f"{_PREFIX}{tag}-"


class OwnedFile:
    """A new, locked file. Files that begin with `companion_prefix` are cleaned up with it."""

    def __init__(self, mode: int = 0o600) -> None:
        self.name = local_prefix() + secrets.token_hex(12)
        self.path = FOLDER / self.name
        self.fd = os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        os.fchmod(self.fd, mode)

    @property
    def companion_prefix(self) -> str:
        return f"{_BACKEND_PREFIX}{self.name}_"

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        os.close(self.fd)

    def remove_with_companions(self) -> None:
        _remove_all(self.name)
        os.close(self.fd)


def _owned_paths() -> Iterator[Path]:
    return (path for path in FOLDER.glob(f"{_PREFIX}*") if "_" not in path.name)


def _remove_all(name: str) -> None:
    for path in FOLDER.glob(f"*{name}_*"):
        path.unlink(missing_ok=True)
    (FOLDER / name).unlink(missing_ok=True)


def bytes_held() -> int:
    """The size of all regions, whichever worker or gateway owns them."""
    total = 0
    for path in _owned_paths():
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total


def triton_is_another_user() -> bool:
    """A guess, from the owner of the files that Triton's Python backend keeps in /dev/shm."""
    for path in FOLDER.glob("triton*_*"):
        with contextlib.suppress(OSError):
            if path.stat().st_uid != os.getuid():
                return True
    return False


def remove_orphans() -> None:
    for path in _owned_paths():
        # An error means that the file is locked, gone, or another user's.
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                status = os.fstat(fd)
                not_locked_yet = status.st_size == 0 and time.time() - status.st_mtime < 5
                if not not_locked_yet:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_all(path.name)
            finally:
                os.close(fd)
