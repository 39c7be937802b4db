"""Writes the log from a thread, so that nothing waits for a pipe that nobody reads."""

import contextlib
import fcntl
import io
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

MAX_WAITING_BYTES = 1024 * 1024
_BATCH_BYTES = 128 * 1024  # with small writes, this thread would fall behind one that logs a flood
_STALLED_AFTER = 1.0  # at exit, a reader that takes nothing for this long is given up
_LONGEST_DRAIN = 5.0


class LogWriter(io.RawIOBase):
    """A file that never blocks. Past MAX_WAITING_BYTES, it drops the oldest lines."""

    def __init__(self, fd: int, on_recovery: Callable[[int], None] = lambda _: None) -> None:
        """`on_recovery` gets the number of dropped lines, once the reader has caught up."""
        self._fd = fd
        self._on_recovery = on_recovery
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # gunicorn forks, and threads do not

    def _reset(self) -> None:
        self.dropped = self._reported = 0
        self._waiting: deque[bytes] = deque()
        self._size = 0  # includes what the thread is writing
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def writable(self) -> bool:
        return True

    @property
    def name(self) -> int:
        return self._fd

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, data: Any) -> int:
        """Each call's lines stay together."""
        lines = bytes(data)
        with self._changed:
            self._waiting.append(lines)
            self._size += len(lines)
            while self._size > MAX_WAITING_BYTES and self._waiting:
                oldest = self._waiting.popleft()
                self._size -= len(oldest)
                self.dropped += oldest.count(b"\n")
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="log", daemon=True)
                self._thread.start()
            self._changed.notify_all()
        return len(lines)

    def drain(self) -> None:
        """Waits until all lines are written, but only while the reader keeps taking them."""
        give_up_at = monotonic() + _LONGEST_DRAIN
        with self._changed:
            while self._size and monotonic() < give_up_at and self._changed.wait(_STALLED_AFTER):
                pass

    def _run(self) -> None:
        while True:
            batch = self._next_batch()
            written = self._write_fully(batch)
            with self._changed:
                self._size -= len(batch)
                self.dropped += 0 if written else batch.count(b"\n")
                missed = self.dropped - self._reported if written and not self._size else 0
                self._reported += missed
                self._changed.notify_all()
            if missed:
                self._on_recovery(missed)

    def _next_batch(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            batch = bytearray()
            while self._waiting and len(batch) < _BATCH_BYTES:
                batch += self._waiting.popleft()
        return bytes(batch)

    def _write_fully(self, batch: bytes) -> bool:
        self._lock(fcntl.LOCK_EX)
        try:
            while batch:
                try:
                    batch = batch[os.write(self._fd, batch) :]
                except BlockingIOError:  # another program has made the shared pipe non-blocking
                    select.select([], [self._fd], [])
        except OSError:  # the reader has closed its end
            return False
        finally:
            self._lock(fcntl.LOCK_UN)
        return True

    def _lock(self, operation: int) -> None:
        """Keeps the lines of gunicorn's other workers out of a batch, where the system can."""
        with contextlib.suppress(OSError):
            fcntl.lockf(self._fd, operation)
