"""The CPU time that a gateway uses with no traffic."""

import contextlib
import time

from benchmarks.measure import print_table, run_seconds
from benchmarks.servers import other_release, scratch
from benchmarks.throughput.work import triton_for
from tests.support.servers import Gateway

SETTLE_SECONDS, SECONDS = 10, 30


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
        before = {each: run_seconds(each) for family in families.values() for each in family}
        time.sleep(SECONDS)
        used = {each: (run_seconds(each) - start) / SECONDS for each, start in before.items()}
    rows = [
        [name, *(f"{total(map(used.get, family)):.2%}" for total in (max, sum))]
        for name, family in families.items()
    ]
    head = ["Side", "The busiest process", "All processes"]
    print_table(head, rows, f"Share of a core, with no traffic for {SECONDS} s")
