"""Takes rows from the input, through the gateway, to the output."""

import asyncio
import functools
from collections.abc import Iterator

from gateway.batch import sharing
from gateway.batch.output import MOST_TRACKED, Output
from gateway.batch.retries import Failure
from gateway.batch.rows import Row, Source
from gateway.batch.sender import Request, Sender, may_have_run
from gateway.batch.target import Target

# How far reading may be ahead of the output, as it is while one row is slow.
_MOST_ROWS_AHEAD = 2**14
_MOST_BYTES_AHEAD = 2**26
_GROWTH = 16  # answered rows, for each further row in a request


class Scoring:
    def __init__(self, source: Source, target: Target, sender: Sender, output: Output) -> None:
        self._source, self._target, self._sender, self._output = source, target, sender, output
        self._unanswered_bytes = 0
        self._moved = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        # While bad rows are frequent, requests shrink, since each one spoils its request.
        self._most_rows = sharing.rows_per_request(target)
        self._rows_per_request: float = self._most_rows

    async def run(self) -> None:
        output = self._output
        ahead = _MOST_ROWS_AHEAD if self._target.retry else MOST_TRACKED
        async with self._tasks:
            for chunk in self._chunks():
                self._source.check_unchanged()
                while chunk[0].number > output.written + 1 and (
                    chunk[-1].number > output.written + ahead
                    or self._unanswered_bytes + output.held_bytes > _MOST_BYTES_AHEAD
                ):
                    self._moved.clear()
                    await self._moved.wait()
                self._unanswered_bytes += sum(row.size for row in chunk)
                if ready := [row for row in chunk if not self._ends_unsent(row)]:
                    await self._start(sharing.groups(ready, self._target))
                await asyncio.sleep(0)
            self._source.check_unchanged()

    def _chunks(self) -> Iterator[list[Row]]:
        chunk, size = [], 0
        for row in self._source.rows(self._output.written):
            chunk.append(row)
            size += row.size
            if len(chunk) + 1 > self._rows_per_request or size >= sharing.MOST_BYTES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def _ends_unsent(self, row: Row) -> bool:
        if row.fault:
            self._fail(row, Failure(str(row.fault), "invalid_request"))
        elif not self._target.retry and self._output.may_have_run(row.number):
            why = "an earlier run ended before its answer was written"
            self._fail(row, may_have_run(self._target, why))
        else:
            return False
        return True

    async def _start(self, groups: list[list[Row]]) -> None:
        for rows in groups:
            await self._sender.turns.take()
            self._tasks.create_task(self._score(rows))

    async def _score(self, rows: list[Row]) -> None:
        first, target = rows[0], self._target
        note = None if target.retry else functools.partial(self._output.note_sent, first.number)
        if first.file is None:
            request = Request(sharing.body(rows, target), len(rows), note_sent=note)
        else:
            request = Request(first.file, 1, "application/octet-stream", note)
        reply = await self._sender.send(request)
        if isinstance(reply, Failure):
            if len(rows) == 1:
                self._fail(first, reply)
            else:
                self._rows_per_request = min(self._rows_per_request, len(rows) // 2)
                await self._start([rows[: len(rows) // 2], rows[len(rows) // 2 :]])
        elif answers := sharing.answers(rows, reply, target):
            self._rows_per_request = min(
                self._rows_per_request + len(rows) / _GROWTH, self._most_rows
            )
            self._finish(rows, answers)
        else:
            await self._start([[row] for row in rows])

    def _fail(self, row: Row, failure: Failure) -> None:
        self._finish([row], [{"error": failure.message, "code": failure.code}])

    def _finish(self, rows: list[Row], answers: list[dict[str, object]]) -> None:
        self._unanswered_bytes -= sum(row.size for row in rows)
        self._output.add(rows, answers)
        self._moved.set()
