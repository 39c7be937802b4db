"""Forwards a supervised Triton's output to the log, and keeps the lines that explain an exit."""

import logging
import threading
from collections import deque
from typing import IO

from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log
from gateway.triton import messages

_MAX_LINE = 4096
_HAS_MARK = ", as it begins with a byte-order mark; save it as UTF-8 without one"


class TritonLog:
    def __init__(self, output: IO[bytes]) -> None:
        self.loading: set[str] = set()  # the models that are being loaded
        self.stuck = False  # Triton is waiting for a load that will never end
        self.serving = False  # from then on, a line may hold what a caller has sent
        self._failures: dict[str, str] = {}  # the reason, by model
        self._saw_mark = self._saw_usage = False
        self._tail: deque[str] = deque(maxlen=15)
        self._thread = threading.Thread(target=self._read, args=[output], daemon=True)
        self._thread.start()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            while data := output.readline(_MAX_LINE):
                if line := data.decode(errors="replace").rstrip():
                    self._handle_line(line)

    def _handle_line(self, line: str) -> None:
        self._saw_usage |= not self.serving and line == messages.LOG_USAGE_BEGINS
        is_usage = self._saw_usage and messages.LOG_USAGE.match(line)
        if not (is_usage or line.startswith(("+-", "| "))):  # usage or tables would fill the tail
            self._tail.append(line[:300])
        self._saw_mark |= bool(messages.LOG_BYTE_ORDER_MARK.search(line))
        if self.serving and not messages.LOG_OF_LOADER.match(line):
            log.log(_level(line), "%s", line, extra=fields(source="triton"))
            return
        if not self.serving and (found := messages.LOG_LOADING.search(line)):
            self.loading.add(found["model"])
        elif found := messages.LOG_LOADED.search(line):
            self.loading.discard(found["model"])
        no_file = messages.LOG_NO_MODEL_FILE.search(line)
        if found := no_file or messages.LOG_LOAD_FAILURE.search(line):
            why = found["why"].replace("\\n", " ").replace('\\"', '"')
            if self._saw_mark and why.startswith(messages.UNREADABLE_CONFIG):
                why, self._saw_mark = why + _HAS_MARK, False
            if not self.serving:
                self._failures[found["model"]] = why
            self.loading.discard(found["model"])
            log.error('model "%s" failed to load: %s', found["model"], why)
            events.add("load", "failed to load", why, warning=True, model=found["model"])
            self.stuck |= bool(no_file)
        else:
            log.log(_level(line), "%s", line, extra=fields(source="triton"))

    def finish(self) -> None:
        self._thread.join(1)

    def report(self) -> str:
        failures = [f'model "{n}" failed to load: {why}' for n, why in self._failures.items()]
        # Triton's orderly exit would scroll a known cause away.
        last = [e for e in self._tail.copy() if not (failures and messages.LOG_NO_CAUSE.search(e))]
        tail = ["The end of its log:", *(f"  {line}" for line in last)]
        return "".join(f"\n{line}" for line in failures + (tail if last else []))


def _level(line: str) -> int:
    """Triton's start-up notes, and its warnings about a missing GPU, only help in debugging."""
    if messages.LOG_ROUTINE.search(line):
        return logging.DEBUG
    return logging.WARNING if messages.LOG_WARNING.search(line) else logging.INFO
