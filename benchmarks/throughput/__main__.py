"""Measures the gateway beside Triton's HTTP port and a plain proxy, and prints Markdown."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import astuple, dataclass
from statistics import median

from benchmarks.measure import met, print_machine, print_table, spread
from benchmarks.servers import proxy, scratch
from benchmarks.throughput import sizes
from benchmarks.throughput.rounds import Side, alternate, ratios
from benchmarks.throughput.work import (
    IMAGE,
    LARGE,
    as_binary,
    as_json,
    as_lists,
    as_sentence,
    triton_for,
)
from tests.support.servers import Gateway

GATEWAY, TRITON, PROXY, BARE = "gateway", "Triton's port", "plain proxy", "bare proxy"
LISTS, INLINE = "gateway, /infer", "gateway, shm off"
LISTS_TARGET = 0.9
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


ROWS = {
    "json-in": Row("3 MB JSON in, 1,000 out", "head", as_json, IMAGE, 8, {TRITON: 1.3}, longer=2),
    "json-both": Row("3 MB JSON in and out", "echo", as_json, IMAGE, 8, {TRITON: 2}, longer=2),
    "binary": Row("602 KB binary in and out", "echo", as_binary, IMAGE, 8, {TRITON: 0.7}),
    "large": Row("11 MB binary in and out", "echo", as_binary, LARGE, 4, {TRITON: 0.7, INLINE: 2}),
    "small": Row("16 floats as JSON", "echo", as_json, FEW, 16, {PROXY: 1.5}),
    "latency": Row("16 floats as JSON", "echo", as_json, FEW, 1, {}, added_ms=1),
    "embed": Row("The demo's `embed`", "embed", None, 1, 32, {TRITON: 0.95}, longer=3),
}
STUDIES = {
    "health": sizes.health_while_decoding,
    "scale": sizes.ten_times,
    "shm": sizes.shared_memory_sweep,
}


def measure(row, options):
    """Starts new servers, so that one row's memory use does not carry over to the next."""
    with scratch() as folder, contextlib.ExitStack() as stack:
        start = stack.enter_context
        triton = start(triton_for(folder, row.model))
        work = row.form(row.model, row.count) if row.form else as_sentence(triton)
        gateway = start(Gateway(folder / "gateway", triton))
        sides = {GATEWAY: Side(work, gateway)}
        if row.form is as_json and not row.added_ms:
            sides[LISTS] = Side(as_lists(row.model, row.count), gateway)
        sides[TRITON] = Side(work)
        sides[PROXY] = Side(work, start(proxy(folder / "plain", triton, "plain")))
        if row.count == FEW:
            sides[BARE] = Side(work, start(proxy(folder / "bare", triton, "bare")))
        if INLINE in row.at_least:
            sides[INLINE] = Side(work, start(Gateway(folder / "off", triton, shm={"mode": "off"})))
        seconds = options.seconds * row.longer
        return alternate(triton, sides, row.connections, options.rounds, seconds)


def _added_ms(ours, theirs):
    return [a.p50_ms - b.p50_ms for a, b in zip(ours, theirs, strict=True)]


def comparisons(row, found):
    if row.added_ms:
        added, least = (_added_ms(found[name], found[TRITON]) for name in (GATEWAY, BARE))
        passed = met(median(added) <= row.added_ms)
        yield f"p50 added to {TRITON}", spread(added, " ms"), f"≤ {row.added_ms} ms", passed
        yield f"({BARE}: the same)", spread(least, " ms"), "", ""
    elif BARE in found:
        yield f"({BARE} over {PROXY})", spread(ratios(found[BARE], found[PROXY])), "", ""
    pairs = [(GATEWAY, name, row.at_least.get(name)) for name in (TRITON, PROXY, INLINE)]
    for ours, theirs, target in [*pairs, (LISTS, GATEWAY, LISTS_TARGET)]:
        if ours in found and theirs in found:
            each = ratios(found[ours], found[theirs])
            goal = (f"≥ {target}x", met(median(each) >= target)) if target else ("", "")
            label = "/infer over the v2 route" if ours == LISTS else f"over {theirs}"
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
