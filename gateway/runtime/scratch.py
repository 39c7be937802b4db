"""Temporary folders, for a local Triton. The gateway itself keeps nothing in TMPDIR."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from gateway.errors import SetupError


class Scratch:
    """Its owner holds a lock on it. So if that process is killed, the next one removes it."""

    def __init__(self, fill: Callable[[Path], None]) -> None:
        """`fill` puts files into the empty folder."""
        self.folder = private_folder() / os.urandom(8).hex()
        self._fill, self._locks = fill, contextlib.ExitStack()
        self._make()
        _in_use.append(self)

    def close(self) -> None:
        _in_use.remove(self)
        shutil.rmtree(self.folder, ignore_errors=True)
        self._locks.close()

    def restore(self) -> None:
        if not (self._files and all(map(os.path.lexists, self._files))):
            self._make()

    def _make(self) -> None:
        self._files: list[Path] = []
        self._locks.close()
        with contextlib.ExitStack() as stack:
            _lock(stack, base := private_folder(), fcntl.LOCK_EX)
            for each in base.iterdir():
                with contextlib.suppress(OSError), contextlib.ExitStack() as unused:
                    _lock(unused, each, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(each)
            self.folder.mkdir(exist_ok=True)
            _lock(self._locks, self.folder, fcntl.LOCK_SH)
        self._fill(self.folder)
        self._files = [self.folder, *self.folder.rglob("*")]


_in_use: list[Scratch] = []


def restore_all() -> None:
    """Puts back what a cleaner of old files has removed."""
    for scratch in _in_use:
        scratch.restore()


def private_folder() -> Path:
    base = Path(tempfile.gettempdir(), f"triton-gateway-{os.getuid()}")
    try:
        base.mkdir(mode=0o700, parents=True, exist_ok=True)
        if base.lstat().st_uid != os.getuid():
            raise PermissionError(0, "another user owns it")
    except OSError as error:
        raise SetupError(f"cannot use {base}: {error.strerror}; set TMPDIR") from None
    return base


def _lock(stack: contextlib.ExitStack, folder: Path, how: int) -> None:
    fd = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, fd)
    fcntl.flock(fd, how)
