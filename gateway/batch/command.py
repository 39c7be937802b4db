"""The command: opens the input and the output, scores what is left, and sums up."""

import asyncio
import contextlib
import dataclasses
import hashlib
import os
import signal
from itertools import islice
from pathlib import Path
from time import monotonic

import uvloop

from gateway.batch.client import Client
from gateway.batch.folder import Folder
from gateway.batch.json_lines import JsonLines
from gateway.batch.output import FIELDS, Job, Output, error_in
from gateway.batch.progress import Progress, counted
from gateway.batch.rows import Misfit, Source
from gateway.batch.scoring import Scoring
from gateway.batch.sender import Sender
from gateway.batch.table import Format, Table
from gateway.batch.target import Target, find_target
from gateway.errors import SetupError, quoted

_TABLES, _LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")
_ROWS_TO_JUDGE = 100


def run_batch(
    path: Path, model: str, out: Path, url: str, keep: list[str], said: Format, timeout_ms: int
) -> int:
    progress, client = Progress("row"), Client(url, timeout_ms)
    try:
        _check_arguments(path, out, keep)
        target = uvloop.run(find_target(client, model, progress.waiting))
        source = _open(path, target, keep, said, progress)
        flags = hashlib.sha256(ascii((keep, said)).encode()).hexdigest()
        job = Job(source.fingerprint, model, flags)
        with contextlib.closing(Output(out, job, target.newest)) as output:
            before, began = output.written, monotonic()
            if before < source.total:
                target = _pinned(target, output)
            if 0 < before < source.total:
                progress.say(f"Going on after row {before:,}.")
            uvloop.run(_score(source, target, client, output, progress))
    except* SetupError as group:
        raise group.exceptions[0] from None
    except* OSError as group:
        error = group.exceptions[0]
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    finally:
        progress.clear()
    if output.written < source.total:
        progress.say(f"Stopped after row {output.written:,}. Run the same command to go on.")
        return 130
    _sum_up(output, output.written - before, monotonic() - began)
    return int(output.failed > 0)


def _pinned(target: Target, output: Output) -> Target:
    """Two versions' answers in one file could not be told apart."""
    if output.version and output.version not in target.versions:
        gone = "which is gone; load it again, with a version_policy that includes it"
        moved = "but that name now leads to another model; remove its alias or rollout"
        raise SetupError(
            f"{output.path} was begun with version {output.version} of {quoted(target.name)}, "
            f"{gone if target.versions else moved}. "
            "To start again instead, remove the file or give another --out"
        )
    return dataclasses.replace(target, version=output.version)


def _check_arguments(path: Path, out: Path, keep: list[str]) -> None:
    path.stat()
    if path.is_dir():
        if Path(os.path.realpath(out)).is_relative_to(path.resolve()):
            raise SetupError(f"{out} would be one of the inputs; give an --out outside {path}")
        if keep:
            raise SetupError("a folder has no columns to --keep; each line names its file")
    elif not path.is_file() or path.suffix.lower() not in _TABLES + _LINES:
        raise SetupError(
            f"{path} is not a .csv, .tsv or .jsonl file, nor a folder; save it as one of those"
        )
    if taken := [name for name in keep if name in FIELDS]:
        raise SetupError(
            f"--keep {taken[0]} would clash with the output's own field {quoted(taken[0])}; "
            f"rename the column, or for a .csv file write --keep {taken[0].upper()}"
        )


def _open(path: Path, target: Target, keep: list[str], said: Format, progress: Progress) -> Source:
    source: Source
    if path.is_dir():
        return Folder(path, target)
    if path.suffix.lower() in _LINES:
        source = JsonLines(path, said.encoding, target, keep)
    else:
        source = table = Table(path, said, target, keep)
        for note in table.notes:
            progress.say(note)
    # A forgotten --keep must not fill the output with errors.
    first = None
    for row in islice(source.rows(0), _ROWS_TO_JUDGE):
        if not isinstance(row.fault, Misfit):
            return source
        first = first or row.fault
    if first:
        raise SetupError(f"{path}, row 1: {first}")
    return source


async def _score(
    source: Source, target: Target, client: Client, output: Output, progress: Progress
) -> None:
    sender = Sender(client, target, progress.waiting)
    scoring = asyncio.create_task(Scoring(source, target, sender, output).run())
    for stop in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(stop, scoring.cancel)
    while not scoring.done():
        progress.show(output.written, source.total, output.failed)
        await asyncio.wait([scoring], timeout=0.25)
    client.close()
    if not scoring.cancelled():
        scoring.result()


def _sum_up(output: Output, scored: int, seconds: float) -> None:
    answered = output.written - output.failed
    text = f"{output.path} has {counted(output.written, 'row')}: "
    text += f"{answered:,} answered, {output.failed:,} failed. "
    if scored:
        text += f"This run did {scored:,} in {seconds:,.1f} s, {scored / seconds:,.1f} a second."
    else:
        text += "Nothing was left to do."
    if line := output.first_error:
        number = line[7 : line.index(b",")].decode()
        text += f"\nThe first to fail is row {number}: {error_in(line)}"
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))
