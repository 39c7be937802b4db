"""Progress on a terminal, and everywhere the reasons for a long wait."""

import contextlib
import os
import sys
from collections import deque
from datetime import timedelta
from time import monotonic

_LONG_WAIT = 2.0  # seconds
_REPEAT_AFTER = 60.0
_LOG_EVERY = 10.0


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def status_line(done: int, total: int, failed: int, rate: float, unit: str) -> str:
    line = f"{done:,} of {counted(total, unit)} ({done * 100 // max(total, 1)}%), {failed:,} failed"
    if not rate:
        return line
    return f"{line}, {rate:,.1f} a second, {timedelta(seconds=round((total - done) / rate))} left"


class Progress:
    def __init__(self, unit: str) -> None:
        self._unit, self._on_terminal = unit, sys.stderr.isatty()
        self._recent: deque[tuple[float, int]] = deque(maxlen=80)  # the rate is over these
        self._quiet_until = monotonic() + _LONG_WAIT
        self._line, self._log_at = "", monotonic() + _LONG_WAIT

    def show(self, done: int, total: int, failed: int) -> None:
        now = monotonic()
        if self._recent and done > self._recent[-1][1]:
            self._quiet_until = now + _LONG_WAIT
        self._recent.append((now, done))
        then, before = self._recent[0]
        rate = (done - before) / (now - then) if now > then else 0.0
        self._line = status_line(done, total, failed, rate, self._unit)
        if self._on_terminal:
            with contextlib.suppress(OSError):
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                self._write(self._line[: width - 1])

    def log_now_and_then(self) -> None:
        """What a terminal shows, for a job that leaves no other sign of life."""
        if not self._on_terminal and (now := monotonic()) > self._log_at:
            self._log_at = now + _LOG_EVERY
            self.say(self._line)

    def waiting(self, why: str) -> None:
        if (now := monotonic()) > self._quiet_until:
            self._quiet_until = now + _REPEAT_AFTER
            self.say(f"waiting: {why}")

    def say(self, text: str) -> None:
        self._write(f"{text}\n")

    def clear(self) -> None:
        self._write("")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end the run
            print("\r\x1b[K" * self._on_terminal + text, end="", file=sys.stderr, flush=True)
