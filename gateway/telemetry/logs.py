"""Log lines: JSON for machines, plain text on a terminal."""

import atexit
import io
import json
import logging
import os
import stat
import sys
from datetime import UTC, datetime
from typing import Any, TextIO

from gateway.config.settings import Log
from gateway.telemetry.log_writer import LogWriter

log = logging.getLogger("gateway")


def fields(**values: object) -> dict[str, Any]:
    """The `extra` that adds these fields to a line."""
    return {"fields": values}


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        pairs = [f"{key}={value}" for key, value in getattr(record, "fields", {}).items()]
        text = " ".join([record.getMessage(), *pairs])
        # Escape control characters, so that users' text cannot forge a line or drive the terminal.
        escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} {escaped}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


def _report_drops(count: int) -> None:
    log.warning("log lines were dropped: standard error was not read", extra=fields(dropped=count))


stderr_writer = LogWriter(2, _report_drops)
atexit.register(stderr_writer.drain)


def stderr_has_reader() -> bool:
    """Whether a write may have to wait for another program, as with a pipe or a terminal."""
    try:
        return not stat.S_ISREG(os.fstat(2).st_mode)
    except OSError:
        return False


def unblocked_stderr() -> TextIO:
    """Standard error, as a stream that never makes its writer wait for a reader."""
    return _BUFFERED_STDERR if stderr_has_reader() else sys.stderr


_BUFFERED_STDERR = io.TextIOWrapper(
    stderr_writer, "utf-8", errors="backslashreplace", line_buffering=True
)


def chosen_format(settings: Log) -> str:
    if settings.format != "auto":
        return settings.format
    return "text" if sys.stderr.isatty() else "json"


def configure_logs(settings: Log, stream: TextIO | None = None) -> None:
    handler = logging.StreamHandler(stream or unblocked_stderr())
    handler.setFormatter(TextLines() if chosen_format(settings) == "text" else JsonLines())
    for logger in (log, logging.getLogger("asyncio")):
        logger.handlers = [handler]
        logger.propagate = False
    set_log_level(settings)


def set_log_level(settings: Log) -> None:
    log.setLevel(settings.level.upper())


class Throttle:
    """Lets through a burst of ten lines of each kind, then one a second."""

    BURST = 10

    def __init__(self) -> None:
        self._next_at: dict[str, float] = {}
        self._dropped: dict[str, int] = {}

    def admit(self, kind: str, now: float) -> int | None:
        """Returns None if this line must be dropped, or else the number dropped since the last."""
        next_at = max(self._next_at.get(kind, 0.0), now - self.BURST + 1)
        if next_at > now:
            self._dropped[kind] = self._dropped.get(kind, 0) + 1
            return None
        self._next_at[kind] = next_at + 1
        return self._dropped.pop(kind, 0)
