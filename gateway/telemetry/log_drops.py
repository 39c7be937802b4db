"""Counts dropped log lines over all processes, including the master, which has no metrics."""

import os
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily

from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.logs import stderr_writer

_FILE_PREFIX = "log-drops-"


class LogDrops:
    def __init__(self, state_dir: SharedStateDir) -> None:
        self._state_dir = state_dir
        self._name = f"{_FILE_PREFIX}{os.urandom(8).hex()}"  # the file outlives its process

    def publish(self) -> None:
        if stderr_writer.dropped:
            self._state_dir.write(self._name, stderr_writer.dropped)

    def collect(self) -> Iterator[CounterMetricFamily]:
        files = self._state_dir.folder.glob(f"{_FILE_PREFIX}*")
        total = sum(self._state_dir.read(path.name) or 0 for path in files)
        text = "Log lines dropped because standard error was not read."
        yield CounterMetricFamily("gateway_log_lines_dropped", text, total)
