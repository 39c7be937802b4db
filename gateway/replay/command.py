"""The command `replay`: selects records, finds the model, runs them, and prints the report."""

import asyncio
import contextlib
import dataclasses
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import uvloop

from gateway.batch.client import Client, Lost, NotSent
from gateway.batch.progress import Progress
from gateway.batch.target import Target, find_target, refusal
from gateway.capture.reader import Filter, Reader
from gateway.errors import SetupError, quoted
from gateway.replay.calls import model_path
from gateway.replay.report import Report
from gateway.replay.runs import Runs
from gateway.replay.selection import Selection
from gateway.tensors.compare import Rule
from gateway.tensors.model import TensorSpec


def run_replay(
    folder: Path, wanted: Filter, to: str, rule: Rule, url: str, timeout_ms: int, force: bool
) -> int:
    progress, client = Progress("request"), Client(url, timeout_ms)
    with Reader(folder, progress.say) as reader:
        selection = Selection(reader, wanted)
        report, finished = Report(selection.skipped), True
        if not (selection.total or selection.skipped.total()):
            raise SetupError(f"no request in {folder} matches, so there is nothing to replay")
        try:
            if selection.total:
                finished = uvloop.run(_run(selection, client, to, rule, force, report, progress))
        except* SetupError as group:
            raise group.exceptions[0] from None
        finally:
            progress.clear()
            if report.done or not selection.total:
                with contextlib.suppress(OSError):
                    os.write(1, "".join(f"{line}\n" for line in report.lines()).encode())
    if not finished:
        progress.say(f"Stopped after {report.done:,} of {selection.total:,}.")
        return 130
    return int(not report.passed or bool(reader.damaged))


async def _run(
    selection: Selection,
    client: Client,
    to: str,
    rule: Rule,
    force: bool,
    report: Report,
    progress: Progress,
) -> bool:
    """False if a signal has stopped it."""
    why = "no reply came"

    def on_wait(reason: str) -> None:
        nonlocal why
        progress.waiting(why := reason)

    async def work() -> None:
        target = await _find(client, to, on_wait)
        if not (target.retry or force):
            raise SetupError(
                f"model {quoted(target.name)} has retry: false, so a request may do harm if it "
                "runs twice; add --force to replay all the same"
            )
        await Runs(selection, client, target, rule, report, on_wait).run()

    running, done, moved_at = asyncio.create_task(work()), 0, monotonic()
    for stop in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(stop, running.cancel)
    try:
        while not running.done():
            if report.done > done:
                done, moved_at = report.done, monotonic()
            # A candidate that is down must fail a script, and not hold it up for ever.
            if monotonic() - moved_at > 2 * client.timeout:
                raise SetupError(f"gave up, since no request ends any more: {why}")
            progress.show(report.done, selection.total, report.errors + report.differ)
            progress.log_now_and_then()
            await asyncio.wait([running], timeout=0.25)
    finally:
        running.cancel()
        await asyncio.wait([running])
        client.close()
    if not running.cancelled():
        running.result()
    return not running.cancelled()


async def _find(client: Client, to: str, on_wait: Callable[[str], None]) -> Target:
    if not (parts := re.fullmatch(r"(.+?)\s*:\s*0*([0-9]+)", to)):
        return await find_target(client, to, on_wait, allow_state=True)
    target = await find_target(client, parts[1], on_wait, allow_state=True)
    try:
        reply = await client.get(model_path(parts[1], parts[2]))
    except (NotSent, Lost) as error:
        raise SetupError(f"{error}; start the gateway") from None
    if reply.status != 200:
        raise refusal(reply)
    outputs = {
        each["name"]: TensorSpec(each["name"], each["datatype"], tuple(each["shape"]))
        for each in reply.json().get("outputs", ())
    }
    return dataclasses.replace(target, version=parts[2], outputs=outputs)
