"""Measures the gateway beside Triton's HTTP port and a plain proxy, and prints Markdown."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

from benchmarks.measure import met, print_machine, print_table, spread
from benchmarks.servers import other_release, proxy, scratch
from benchmarks.throughput import sizes
from benchmarks.throughput.bad_caller import bad_caller
from benchmarks.throughput.idle import idle
from benchmarks.throughput.rounds import Side, alternate, ratios
from benchmarks.throughput.work import (
    IMAGE,
    LARGE,
    accepting_gzip,
    as_binary,
    as_json,
    as_lists,
    as_sentence,
    triton_for,
)
from tests.support.servers import Gateway

GATEWAY, TRITON, PROXY, BARE = "gateway", "Triton's port", "plain proxy", "bare proxy"
LISTS, INLINE = "gateway, /infer", "gateway, shm off"
TWO, UNMERGED = "gateway, two workers", "gateway, merge off"
GZIP, TRITON_GZIP = "gateway, gzip accepted", "Triton's port, gzip accepted"
EARLIER = "the other gateway"
LISTS_TARGET, GZIP_TARGET = 0.9, 0.8
FEW = 16


@dataclass
class Row:
    title: str
    model: str
    form: Callable | None  # None for a sentence
    count: int
    connections: int
    at_least: dict[str, float]  # targets for the gateway's rate divided by each other side's
    added_ms: float | None = None
    longer: int = 1  # multiplies a round's length, for rows that would get too few answers
    merged: bool = False
    gzip: bool = False  # it is also measured from clients that accept gzip


ROWS = {
    "json-in": Row("3 MB JSON in, 1,000 out", "head", as_json, IMAGE, 8, {TRITON: 2}, longer=2),
    "json-both": Row(
        "3 MB JSON in and out", "echo", as_json, IMAGE, 8, {TRITON: 2.2}, longer=2, gzip=True
    ),
    "binary": Row(
        "602 KB binary in and out", "echo", as_binary, IMAGE, 8, {TRITON: 0.9}, gzip=True
    ),
    "large": Row("11 MB binary in and out", "echo", as_binary, LARGE, 4, {TRITON: 1, INLINE: 2}),
    "small": Row("16 floats as JSON", "echo", as_json, FEW, 16, {PROXY: 1.3}),
    "latency": Row("16 floats as JSON", "echo", as_json, FEW, 1, {}, added_ms=0.86),
    "embed": Row("The demo's `embed`", "embed", None, 1, 32, {TRITON: 1}, longer=3, merged=True),
    "merged": Row("16 floats, merged", "batching", as_json, FEW, 128, {TRITON: 0.45}, merged=True),
    "merged-16": Row("16 floats, merged", "batching", as_json, FEW, 16, {TRITON: 0.3}, merged=True),
    "merged-1": Row(
        "16 floats, merged", "batching", as_json, FEW, 1, {}, added_ms=0.86, merged=True
    ),
    "looping": Row(
        "2 ms a request, merged", "looping", as_json, FEW, 128, {TRITON: 5}, merged=True
    ),
}
STUDIES = {
    "health": sizes.health_while_decoding,
    "scale": sizes.ten_times,
    "bad-caller": bad_caller,
    "idle": idle,
    "shm": sizes.shared_memory_sweep,
}


def measure(row, options):
    """Starts new servers, so that one row's memory use does not carry over to the next."""
    with scratch() as folder, contextlib.ExitStack() as stack:
        start = stack.enter_context
        triton = start(triton_for(folder, row.model))
        work = row.form(row.model, row.count) if row.form else as_sentence(triton)
        merging = {"models": {row.model: {"merge": True}}} if row.merged else {}

        def another(name, **settings):
            server = start(Gateway(folder / name, triton, **settings))
            server.wait_until(lambda: server.metric("workers") == settings.get("workers", 1))
            return Side(work, server)

        sides = {GATEWAY: another("gateway", **merging), TRITON: Side(work)}
        gateway = sides[GATEWAY].front
        if row.merged:
            sides[UNMERGED] = another("unmerged")
            if row.connections > 1:
                sides[TWO] = another("two", workers=2, **merging)
        else:
            sides[PROXY] = Side(work, start(proxy(folder / "plain", triton, "plain")))
            if row.form is as_json and not row.added_ms:
                sides[LISTS] = Side(as_lists(row.model, row.count), gateway)
            if row.count == FEW:
                sides[BARE] = Side(work, start(proxy(folder / "bare", triton, "bare")))
        if row.gzip:
            sides[GZIP] = Side(accepting_gzip(work), gateway)
            sides[TRITON_GZIP] = Side(accepting_gzip(work))
        if INLINE in row.at_least:
            sides[INLINE] = another("off", shm={"mode": "off"})
        if options.beside:
            sides[EARLIER] = another("earlier", env=other_release(options.beside), **merging)
        seconds = options.seconds * row.longer
        return alternate(triton, sides, row.connections, options.rounds, seconds)


def _added_ms(ours, theirs):
    return [a.p50_ms - b.p50_ms for a, b in zip(ours, theirs, strict=True)]


def comparisons(row, found):
    if row.added_ms:
        added = _added_ms(found[GATEWAY], found[TRITON])
        passed = met(median(added) <= row.added_ms)
        yield f"p50 added to {TRITON}", spread(added, " ms"), f"≤ {row.added_ms} ms", passed
        for name in [name for name in (BARE, UNMERGED, EARLIER) if name in found]:
            yield (
                f"({name}: the same)",
                spread(_added_ms(found[name], found[TRITON]), " ms"),
                "",
                "",
            )
    elif BARE in found:
        yield f"({BARE} over {PROXY})", spread(ratios(found[BARE], found[PROXY])), "", ""
    others = (TRITON, PROXY, INLINE, UNMERGED, EARLIER)
    pairs = [(GATEWAY, name, row.at_least.get(name)) for name in others]
    pairs += [(LISTS, GATEWAY, LISTS_TARGET), (GZIP, GATEWAY, GZIP_TARGET)]
    pairs += [(GZIP, TRITON_GZIP, None), (TWO, TRITON, None), (EARLIER, TRITON, None)]
    for ours, theirs, target in pairs:
        if ours in found and theirs in found:
            each = ratios(found[ours], found[theirs])
            goal = (f"≥ {target}x", met(median(each) >= target)) if target else ("", "")
            label = f"over {theirs}" if ours == GATEWAY else f"{ours} over {theirs}"
            yield label, spread(each), *goal


def print_sides(title, found):
    head = ["Side", "A second", "p50, ms", "p99, ms", "Own CPU, ms", "Triton's CPU, ms"]
    rows = []
    for name, rounds in found.items():
        *columns, peaks = zip(*map(astuple, rounds), strict=True)
        rows.append([name, *(f"{median(column):.2f}" for column in columns), f"{max(peaks):.0f}"])
    print_table([*head, "Peak, MiB"], rows, title)


def main():
    names = [*ROWS, *STUDIES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=5, help="for each side (5)")
    parser.add_argument("--seconds", type=int, default=3, help="of a round (3); slow rows get more")
    parser.add_argument("--beside", type=Path, help="a checkout of another release, to compare")
    options = parser.parse_args()
    print_machine()
    print(f"Medians (and ranges) of {options.rounds} rounds of {options.seconds} s.")
    print("CPU time is for one request. Peak memory is the side's own, with shared memory.")
    summary = []
    for name in options.rows:
        if name in STUDIES:
            STUDIES[name](options)
            continue
        row = ROWS[name]
        title = f"{row.title}; {row.connections} connection{'s' * (row.connections > 1)}"
        found = measure(row, options)
        print_sides(title, found)
        summary += [[title, *comparison] for comparison in comparisons(row, found)]
    if summary:
        print_table(["Work", "Gateway", "Measured", "Target", "Met"], summary, "Targets")


if __name__ == "__main__":
    main()
