"""Runs the selected records again, and tells the report how each went."""

import asyncio
import dataclasses
import math
import secrets
from collections.abc import Callable, Coroutine
from functools import partial

from gateway.batch.client import Client
from gateway.batch.retries import Failure
from gateway.batch.sender import Sender
from gateway.batch.target import Target
from gateway.capture.reader import Place, Record
from gateway.capture.schema import Flag
from gateway.replay import calls
from gateway.replay.report import Report
from gateway.replay.selection import NOT_WHOLE, UNREADABLE, Selection
from gateway.tensors.compare import Comparison, Rule, compare, worst
from gateway.tensors.tensor import Tensor

_MOST_BYTES_UNDER_WAY = 64 * 2**20  # of records. Their bodies and replies take as much again


class Runs:
    def __init__(
        self,
        selection: Selection,
        client: Client,
        target: Target,
        rule: Rule,
        report: Report,
        on_wait: Callable[[str], None],
    ) -> None:
        self._selection, self._target, self._rule, self._report = selection, target, rule, report
        self._read = selection.reader.read
        self._client, self._on_wait = client, on_wait
        self._sender = Sender(client, target, on_wait, repeats_errors=False)
        self._tasks, self._bytes, self._ended = asyncio.TaskGroup(), 0, asyncio.Event()

    async def run(self) -> None:
        async with self._tasks:
            for place in self._selection.singles():
                if record := self._read(place):
                    size = len(record.row.requests) + len(record.row.responses)
                    await self._start(size, partial(self._run_single, record))
                else:
                    self._report.skip(UNREADABLE)
            for steps in self._selection.sequences():
                if all(map(self._read, steps)):
                    await self._start(0, partial(self._run_sequence, steps))
                else:
                    self._report.skip(NOT_WHOLE, len(steps))

    async def _start(self, size: int, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """The work begins with a turn, and gives it back."""
        while self._bytes and self._bytes + size > _MOST_BYTES_UNDER_WAY:
            self._ended.clear()
            await self._ended.wait()
        await self._sender.turns.take()
        self._bytes += size

        def ended(_: object) -> None:
            self._bytes -= size
            self._ended.set()

        self._tasks.create_task(work()).add_done_callback(ended)

    async def _run_single(self, record: Record) -> None:
        sequence_id = None
        if self._target.stateful and record.requests:  # it must not join a live sequence
            sequence_id = _fresh_id(record.requests[0].parameters.get("sequence_id"))
        await self._run(self._sender, record, sequence_id)

    async def _run_sequence(self, steps: list[Place]) -> None:
        """It keeps its turn to the end, or new sequences could take all turns and wait for it."""
        once = dataclasses.replace(self._target, retry=False, why_once="it is a step of a sequence")
        sender, sequence_id = Sender(self._client, once, self._on_wait), None
        try:
            for place in steps:
                if not ((record := self._read(place)) and record.requests):
                    self._report.fail("", "unreadable", "a step was removed while its sequence ran")
                    continue
                given = record.requests[0].parameters.get("sequence_id")
                sequence_id = sequence_id or _fresh_id(given)
                await sender.turns.take()
                await self._run(sender, record, sequence_id)
        finally:
            self._sender.turns.give_back()

    async def _run(self, sender: Sender, record: Record, sequence_id: int | str | None) -> None:
        row, report = record.row, self._report
        expected = [reply.outputs for reply in record.replies]
        found: list[list[Tensor]] = []
        ms = triton_ms = 0.0
        if not record.requests:
            sender.turns.give_back()
            return report.skip(UNREADABLE)
        for number, request in enumerate(record.requests):
            if number:
                await sender.turns.take()
            request.id = row.body_id or row.id
            if sequence_id:
                request.parameters["sequence_id"] = sequence_id
            call = calls.http_request(self._target, request, bool(row.flags & Flag.SPLITS))
            reply, outcome = await sender.exchange(call)
            try:
                if not isinstance(outcome, Failure):
                    found += calls.responses(self._target, reply, expected)
            except ValueError as error:
                outcome = Failure(f"its reply cannot be read: {error}", "bad_reply")
            if isinstance(outcome, Failure):
                if row.code != "ok":
                    return report.failed_before(again=True)
                return report.fail(row.id, outcome.code, outcome.message)
            ms, triton_ms = ms + reply.seconds * 1000, triton_ms + reply.triton_seconds * 1000
        if row.code != "ok":
            return report.failed_before(again=False)
        report.time(row.ms, ms, row.triton_ms, triton_ms)
        report.compared(row.id, compare_responses(self._rule, expected, found, row.flags))


def compare_responses(
    rule: Rule, expected: list[list[Tensor]], found: list[list[Tensor]], flags: int
) -> Comparison:
    if flags & Flag.CUT:  # as at a stop string. What would have followed is not known
        found = found[: len(expected)]
    if len(found) != len(expected):
        return Comparison(False, math.inf, f"{len(found)} responses came, not {len(expected)}")
    results = []
    for number, pair in enumerate(zip(expected, found, strict=True), 1):
        result = compare(rule, *pair, batched=bool(flags & Flag.BATCHED))
        if len(found) > 1 and not result.agree:
            where = f"{'piece' if flags & Flag.PIECES else 'response'} {number}"
            result = dataclasses.replace(result, reason=f"in {where}, {result.reason}")
        results.append(result)
    return worst(results)


def _fresh_id(given: object) -> int | str | None:
    """Of the same kind, and small if that was, since a model may read it as 32 bits."""
    if not given:
        return None
    if isinstance(given, int):
        least = 2**30 if given < 2**32 else 2**61
        return least + secrets.randbelow(least)
    return f"replay-{secrets.token_hex(16)}"
