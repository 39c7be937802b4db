"""Progress on a terminal, and elsewhere only the reasons for a long wait."""

import contextlib
import os
import sys
from collections import deque
from datetime import timedelta
from time import monotonic

_LONG_WAIT = 2.0  # seconds
_REPEAT_AFTER = 60.0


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

    def show(self, done: int, total: int, failed: int) -> None:
        now = monotonic()
        if self._recent and done > self._recent[-1][1]:
            self._quiet_until = now + _LONG_WAIT
        self._recent.append((now, done))
        then, before = self._recent[0]
        rate = (done - before) / (now - then) if now > then else 0.0
        if self._on_terminal:
            with contextlib.suppress(OSError):
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                self._write(status_line(done, total, failed, rate, self._unit)[: width - 1])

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
