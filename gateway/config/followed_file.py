"""Notices when a file that people or programs rewrite has settled."""

import os
import time
from pathlib import Path
from typing import NamedTuple

# Half a second, less the jitter between two looks.
_SETTLES_IN = 0.49  # half a YAML file is often valid, and `command > file` first empties it
_REWRITES_WITHIN = 2.0
_LONGEST_WAIT = 5.0  # for a file that never stops changing
_COARSE_TIMES = 2.0  # a file's times may not show a second write before then


class Content(NamedTuple):
    data: bytes = b""
    error: str = ""  # why it cannot be read


def read_content(path: Path) -> Content:
    try:
        return Content(path.read_bytes())
    except OSError as error:
        return Content(error=error.strerror or str(error))


class Settling:
    """No I/O. A file that is rewritten again and again is often seen empty, or half written."""

    def __init__(self) -> None:
        self._seen: dict[Content, tuple[float, float]] = {}  # when each was first and last seen
        self._written_at = 0
        self._unsettled_since: float | None = None

    def has_settled(self, content: Content, written_at: int, now: float) -> bool:
        since = self._seen.pop(content, (now, now))[0]
        # These may come back, since `content` may be the beginning of their next write.
        self._seen = {
            whole: (first, last)
            for whole, (first, last) in self._seen.items()
            if whole.data and whole.data.startswith(content.data) and now < last + _REWRITES_WITHIN
        }
        may_be_part = bool(self._seen)
        if (may_be_part or not content.data) and written_at != self._written_at:
            since = now
        self._seen[content], self._written_at = (since, now), written_at
        if self._unsettled_since is None:
            self._unsettled_since = now
        overdue = now - self._unsettled_since >= _LONGEST_WAIT and not may_be_part
        if overdue or now - since >= _SETTLES_IN:
            self._unsettled_since = None
            return True
        return False


class FollowedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._settling = Settling()
        self._settled: tuple[object, Content] = None, Content()

    def look(self) -> Content | None:
        """None while it is changing. An unchanged file is not read again."""
        stamp, written_at = self._stamp()
        if stamp and stamp == self._settled[0]:
            return self._settled[1]
        content = read_content(self.path)
        if not self._settling.has_settled(content, written_at, time.monotonic()):
            return None
        self._settled = None if content.error else stamp, content
        return content

    def _stamp(self) -> tuple[object, int]:
        """The first changes when the file does. It is None if that cannot be told."""
        try:
            found = os.stat(self.path)
        except OSError:
            return None, 0
        stamp = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        return stamp if time.time() - found.st_ctime > _COARSE_TIMES else None, found.st_mtime_ns
