"""Measures what it costs to capture every small request, and to find one among a million."""

import argparse
import contextlib
import json
import random
import subprocess
import time
from statistics import median

from benchmarks.measure import MIB, met, print_machine, print_table, spread
from benchmarks.servers import scratch
from benchmarks.throughput.rounds import Side, alternate, ratios
from benchmarks.throughput.work import as_json, triton_for
from gateway.capture.writer import Writer
from tests.capture.rig import row, size_of, write
from tests.support.servers import COMMAND, Gateway, wait_for

GOAL, FLOATS, WORKERS = 0.9, 16, 4
# For each row: its title, the model, its settings and the connections.
ROWS = {
    "small": ("16 floats", "echo", {}, 16),
    "merged": ("16 floats, merged", "batching", {"merge": True}, 128),
}


def rate(title, model, own, connections, options):
    with scratch() as folder, contextlib.ExitStack() as stack:
        triton = stack.enter_context(triton_for(folder, model))
        settings = {"capture": {"dir": "capture"}, "models": {model: own | {"capture": 1}}}
        on = stack.enter_context(Gateway(folder / "on", triton, **settings))
        off = stack.enter_context(Gateway(folder / "off", triton, models={model: own}))
        work = as_json(model, FLOATS)
        sides = {"on": Side(work, on), "off": Side(work, off)}
        rounds = alternate(triton, sides, connections, options.rounds, options.seconds)
        wait_for(lambda: on.metric("captured_total") == on.metric("requests_total"))
        kept = on.metric("captured_total", result="kept") / on.metric("requests_total")
    shares = ratios(rounds["on"], rounds["off"])
    rates = [f"{median(r.rate for r in rounds[side]):,.0f}" for side in ("off", "on")]
    cpu = [f"{median(r.front_cpu_ms for r in rounds[side]) * 1000:.0f}" for side in ("off", "on")]
    passed = met(median(shares) >= GOAL and kept == 1)
    return [title, *rates, spread(shares), " to ".join(cpu), f"{kept:.1%}", passed]


def lookup(count):
    """The workers' last files have no index yet, as while a gateway runs."""
    rng, sample, writers = (
        random.Random(0),
        row(values=[0.5] * FLOATS),
        [Writer() for _ in range(WORKERS)],
    )
    with scratch() as folder:
        wanted = []
        for turn, first in enumerate(range(0, count, 5000)):
            rows = [
                sample._replace(id=rng.randbytes(16).hex(), time=time.time())
                for _ in range(min(5000, count - first))
            ]
            wanted.append(rng.choice(rows).id)
            write(folder, rows, writers[turn % WORKERS], WORKERS, max_bytes=20 * 2**30)
        seconds = []
        for request_id in [wanted[0], wanted[-1], *rng.choices(wanted, k=5)]:
            began, command = time.monotonic(), ["requests", "--dir", folder, "--id", request_id]
            printed = subprocess.run([*COMMAND, *command], capture_output=True, check=True).stdout
            seconds.append(time.monotonic() - began)
            if json.loads(printed)["id"] != request_id:
                raise RuntimeError(f"{request_id} gave {printed}")
        files = len(list(folder.iterdir()))
        size = f"{size_of(folder) / MIB:,.0f} MiB"
    return [f"{count:,}", files, size, spread(seconds, " s"), met(max(seconds) <= 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*ROWS, "lookup"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=3, help="of each round")
    parser.add_argument("--records", type=int, default=1_000_000)
    options = parser.parse_args()
    print_machine()
    if table := [rate(*each, options) for n, each in ROWS.items() if options.only in (None, n)]:
        head = ["Requests", "A second, off", "On", "Share", "Gateway's CPU, µs", "Kept"]
        print_table([*head, f"At least {GOAL:.0%}"], table, "Capturing every request")
    if options.only in (None, "lookup"):
        head = ["Records", "Files", "Size", "`requests --id`, with its start", "Within 1 s"]
        print_table(head, [lookup(options.records)], "Finding one")


if __name__ == "__main__":
    main()
