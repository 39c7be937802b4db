"""Measures the gRPC port beside Triton's own and a bare pass-through, and prints Markdown."""

import argparse
from dataclasses import astuple, dataclass
from statistics import median

import numpy as np

from benchmarks.grpc_port.overload import goodput
from benchmarks.grpc_port.rounds import PassThrough, alternate
from benchmarks.measure import met, print_machine, print_table, spread
from benchmarks.overload.testbed import SERIAL, Testbed
from benchmarks.servers import scratch
from benchmarks.throughput.rounds import ratios
from benchmarks.throughput.work import IMAGE, triton_for
from tests.support.grpc_calls import GrpcGateway, floats

GATEWAY, TRITON, BARE = "gateway", "Triton's port", "pass-through"
TIMES, GOODPUT = 10, 0.95


@dataclass
class Row:
    title: str
    model: str
    count: int
    in_flight: int
    at_least: dict[str, float]  # targets for the gateway's rate divided by another side's
    merged: bool = False


ROWS = {
    "small": Row("16 floats, not merged", "echo", 16, 16, {BARE: 0.6}),
    "merged": Row("16 floats, merged", "batching", 16, 128, {BARE: 1}, merged=True),
    "binary": Row("602 KB in and out", "echo", IMAGE, 8, {TRITON: 0.5}),
}


def throughput(row, options):
    title = f"{row.title}; {row.in_flight} in flight"
    shape = (1, row.count) if row.merged else (1, 1, row.count)
    message = floats(row.model, np.random.default_rng(0).random(shape))
    settings = {"models": {row.model: {"merge": row.merged}}}
    with (
        scratch() as folder,
        triton_for(folder, row.model) as triton,
        GrpcGateway(folder / "gateway", triton, **settings) as gateway,
        PassThrough(folder / "bare", triton) as bare,
    ):
        sides = {GATEWAY: gateway, TRITON: triton, BARE: bare}
        found = alternate(triton, sides, message, row.in_flight, options)
    lines = [
        [name, *(f"{median(column):.2f}" for column in zip(*map(astuple, rounds), strict=True))]
        for name, rounds in found.items()
    ]
    print_table(["Side", "A second", "Own CPU, ms", "Triton's CPU, ms"], lines, title)
    for other in (BARE, TRITON):
        each, target = ratios(found[GATEWAY], found[other]), row.at_least.get(other)
        goal = (f"≥ {target}x", met(median(each) >= target)) if target else ("", "")
        yield title, f"over {other}", spread(each), *goal


def overload(options):
    title, seconds, lines = f"{TIMES} times a model's capacity", 4 * options.seconds, []
    with scratch() as folder, (testbed := Testbed(folder, seconds, 0, [SERIAL])).triton as triton:
        capacity = testbed.capacity(SERIAL)
        with GrpcGateway(folder / "gateway", triton) as gateway:
            found = {GATEWAY: goodput(gateway, SERIAL, TIMES * capacity, seconds)}
        testbed.drain(SERIAL)
        found[TRITON] = goodput(triton, SERIAL, TIMES * capacity, seconds)
    for name, (rate, statuses) in found.items():
        counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        lines.append([name, f"{rate / capacity:.1%}", counts])
    print_table(["Side", "Goodput", "Calls"], lines, f"{title} of {capacity:.1f} a second")
    share = found[GATEWAY][0] / capacity
    yield title, "goodput", f"{share:.1%}", f"≥ {GOODPUT:.0%}", met(share >= GOODPUT)


def main():
    names = [*ROWS, "overload"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grpc_port", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=4, help="for each side (4)")
    parser.add_argument("--seconds", type=int, default=3, help="of a round (3); overload gets more")
    options = parser.parse_args()
    print_machine()
    print(f"Medians (and ranges) of {options.rounds} rounds of {options.seconds} s.")
    print("CPU time is for one request.")
    summary = []
    for name in options.rows:
        summary += throughput(ROWS[name], options) if name in ROWS else overload(options)
    print_table(["Work", "Gateway", "Measured", "Target", "Met"], summary, "Targets")


if __name__ == "__main__":
    main()
