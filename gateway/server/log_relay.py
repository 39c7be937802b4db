"""Passes a worker's standard error on through the master.

The master always reads it. So no write can block the worker, not even one by gRPC's C++ code,
and the lines of several workers cannot mix.
"""

import os
import threading

from gateway.telemetry.log_writer import MAX_WAITING_BYTES
from gateway.telemetry.logs import stderr_writer


class LogRelay:
    def __init__(self) -> None:
        """The owner gives `worker_end` to the worker, and then closes it."""
        own_end, self.worker_end = os.pipe()
        self._thread = threading.Thread(target=_copy_lines, args=[own_end], daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Waits for the last lines of a worker that has exited."""
        self._thread.join(1)


def _copy_lines(fd: int) -> None:
    with open(fd, "rb") as pipe:
        while line := pipe.readline(MAX_WAITING_BYTES // 2):
            stderr_writer.write(line if line.endswith(b"\n") else line + b"\n")
