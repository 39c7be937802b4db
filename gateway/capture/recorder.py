"""One worker's buffer between its requests and the disk. No request waits for either."""

import asyncio
import contextlib
import sqlite3
from collections import Counter, deque
from functools import partial
from operator import attrgetter

from gateway.capture.disk import on_disk
from gateway.capture.schema import Row, size_of
from gateway.capture.writer import Writer
from gateway.config.live import LiveSettings
from gateway.runtime.background import BackgroundTasks, until_next_tick, wait_at_most
from gateway.telemetry.metrics import Metrics

MAX_RECORD_BYTES = 16 * 2**20
BUFFER_BYTES = 64 * 2**20
# The results in gateway_captured_total.
KEPT, REPLAY = "kept", "replay"
TOO_LARGE, NO_BUFFER, NO_DISK = "dropped_size", "dropped_buffer", "dropped_disk"

_WRITE_AT_BYTES = BUFFER_BYTES // 8
_TICK, _IDLE_TICK = 0.25, 0.5
_LAST_WRITE_SECONDS = 3
_model = attrgetter("model")


class Recorder:
    def __init__(self, settings: LiveSettings, metrics: Metrics) -> None:
        self.held = 0  # by rows that are not on disk yet, and by the recordings under way
        self.count = metrics.captured.add
        self._settings = settings
        self._folder = settings.current.capture  # the last settings that had one
        self._rows: list[Row] = []
        self._size = 0  # of those
        self._much = asyncio.Event()
        self._writer = Writer()
        self._writing: asyncio.Task[None] | None = None
        self._background = BackgroundTasks()

    def start(self) -> None:
        self._background.repeat("capture", 0, self._step)

    def add(self, row: Row) -> bool:
        if self.held + (size := size_of(row)) > BUFFER_BYTES:
            self.count(row.model, NO_BUFFER)
            return False
        self._rows.append(row)
        self.held += size
        self._size += size
        if self._size > _WRITE_AT_BYTES:
            self._much.set()
        return True

    async def _step(self) -> None:
        if self._settings.current.capture.dir:
            self._folder = self._settings.current.capture
        await wait_at_most(self._much, until_next_tick(_TICK if self._writing else _IDLE_TICK))
        self._writing = asyncio.create_task(self._write()) if self._rows else None
        if self._writing:
            await asyncio.shield(self._writing)  # `close` must not write beside it

    async def _write(self) -> None:
        settings = self._settings.current
        folder = settings.capture if settings.capture.dir else self._folder
        rows, size, self._rows, self._size = deque(self._rows), self._size, [], 0
        models = Counter(map(_model, rows))
        try:
            if folder.dir:
                await on_disk(partial(self._writer.write, rows, folder, settings.workers))
        except (OSError, sqlite3.Error) as error:
            raise OSError(f"cannot write in {folder.dir}, so records are lost: {error}") from None
        finally:
            self.held -= size
            lost = Counter(map(_model, rows.copy()))
            for result, counts in (KEPT, models - lost), (NO_DISK, lost):
                for model, count in counts.items():
                    self.count(model, result, amount=count)

    async def close(self) -> None:
        await self._background.close()
        with contextlib.suppress(OSError):  # which a timeout is too
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                if self._writing:
                    await asyncio.wait([self._writing])
                if self._rows:
                    await self._write()
                if self._folder.dir:
                    await on_disk(self._writer.finish)
