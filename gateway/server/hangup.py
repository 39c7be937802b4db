"""Tells the two meanings of SIGHUP apart: "reload", and "your terminal has closed"."""

import os
import signal
from collections.abc import Callable
from time import monotonic

_CLOSES_WITHIN = 2.0  # seconds; some terminals send the signal first


class Hangup:
    def __init__(self, reload: Callable[[], None]) -> None:
        self._reload = reload
        under_nohup = signal.signal(signal.SIGHUP, self._handle) == signal.SIG_IGN
        self._ends_with_terminal = _has_terminal() and not under_nohup
        self._pending, self._watch_until = False, 0.0

    def _handle(self, *_: object) -> None:
        self._pending, self._watch_until = True, monotonic() + _CLOSES_WITHIN

    def terminal_has_closed(self) -> bool:
        """Call it often. It also starts the reload, which a signal handler must not do."""
        if self._ends_with_terminal and monotonic() < self._watch_until and not _has_terminal():
            return True
        if self._pending:
            self._pending = False
            self._reload()
        return False


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
