"""The CPU time that a gateway uses with no traffic."""

import contextlib
import time
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.servers import other_release, scratch
from benchmarks.throughput.work import triton_for
from tests.support.servers import Gateway

SETTLE_SECONDS, SECONDS = 10, 30


def _run_seconds(process):
    """From the scheduler's own count: clock ticks are too coarse for an idle process."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def idle(options):
    sides = {"gateway": {}}
    if options.beside:
        sides["the other gateway"] = other_release(options.beside)
    with scratch() as folder, contextlib.ExitStack() as stack:
        triton = stack.enter_context(triton_for(folder, "echo"))
        families = {
            name: stack.enter_context(Gateway(folder / str(index), triton, env=env)).family()
            for index, (name, env) in enumerate(sides.items())
        }
        time.sleep(SETTLE_SECONDS)
        before = {each: _run_seconds(each) for family in families.values() for each in family}
        time.sleep(SECONDS)
        used = {each: (_run_seconds(each) - start) / SECONDS for each, start in before.items()}
    rows = [
        [name, *(f"{total(map(used.get, family)):.2%}" for total in (max, sum))]
        for name, family in families.items()
    ]
    head = ["Side", "The busiest process", "All processes"]
    print_table(head, rows, f"Share of a core, with no traffic for {SECONDS} s")
