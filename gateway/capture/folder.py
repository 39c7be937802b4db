"""Names, lists and removes capture files. It touches nothing else in their folder."""

import contextlib
import os
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from gateway.config.capture import Capture
from gateway.errors import SetupError

JOURNAL = "-journal"  # SQLite's, beside a file while it is written
_NAME = re.compile(rf"(capture-([0-9]{{13}})-[0-9a-f]{{16}}\.sqlite)(?:{JOURNAL})?")


@dataclass(slots=True)
class File:
    path: str
    oldest: float  # none of its requests ended before this
    written: float = 0.0
    size: int = 0  # with its journal


def check_folder(folder: Path) -> None:
    """Raises unless files could be made there. It makes nothing."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not os.path.isdir(nearest):
        raise SetupError(f"capture.dir: {nearest} is not a folder; name one")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SetupError(
            f"capture.dir: this user may not write in {nearest}; allow it, or name another folder"
        )


def create_file(folder: Path, oldest: float) -> Path:
    """Only this user may read it, whatever the umask. SQLite gives its journal the same mode."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            with contextlib.suppress(FileExistsError):
                each.mkdir(0o700)
                each.chmod(0o700)
    path = folder / f"capture-{int(oldest * 1000):013}-{secrets.token_hex(8)}.sqlite"
    path.touch(0o600, exist_ok=False)
    path.chmod(0o600)
    return path


def list_files(folder: Path) -> list[File]:
    """By the age of their last request, the oldest first."""
    files: dict[str, File] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if (name := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    found, path = entry.stat(), os.path.join(folder, name[1])
                    file = files.setdefault(path, File(path, int(name[2]) / 1000))
                    file.written = max(file.written, found.st_mtime)
                    file.size += found.st_size
    return sorted(files.values(), key=lambda file: (file.written, file.oldest))


def remove_file(path: str | Path) -> None:
    for each in (path, f"{path}{JOURNAL}"):
        with contextlib.suppress(FileNotFoundError):  # another process was quicker
            os.unlink(each)


def sweep(settings: Capture, room: int = 0) -> bool:
    """Removes what is too old, and then the oldest until `room` is free. False if none is left."""
    try:
        files = list_files(settings.dir) if settings.dir else []
    except FileNotFoundError:
        return False
    expired = time.time() - settings.keep_ms / 1000
    files.sort(key=lambda file: file.oldest >= expired)
    total, refusal = sum(file.size for file in files), None
    for file in files:
        if file.oldest >= expired and total + room <= settings.max_bytes:
            break
        try:
            remove_file(file.path)
            total -= file.size
        except PermissionError as error:  # another user's gateway may have written it
            refusal = error
    if refusal and total + room > settings.max_bytes:
        raise refusal
    return total > 0
