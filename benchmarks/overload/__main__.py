"""Offers more load than a model can take, and prints as Markdown what each front makes of it."""

import argparse
import resource
from pathlib import Path

from benchmarks.measure import met, print_machine, print_table
from benchmarks.overload import log_pipe, neighbours, sharing, simulated, stalls, tenants, uneven
from benchmarks.overload.rows import ROWS
from benchmarks.overload.score import WARM_UP
from benchmarks.overload.sweep import sweep
from benchmarks.overload.testbed import Testbed
from benchmarks.servers import scratch

PLOT = Path(__file__).parents[2] / "docs/goodput.svg"


def main():
    others = sharing, tenants, uneven, neighbours, stalls, log_pipe, simulated
    every = [*ROWS, *(row for module in others for row in module.ROWS)]
    rows = {row.__name__.replace("_", "-"): row for row in every}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=[*rows, "sweep"], default=[*rows, "sweep"])
    parser.add_argument("--seconds", type=float, default=8, help="of each load (8)")
    parser.add_argument("--seed", type=int, default=1, help="of the arrivals (1)")
    parser.add_argument("--plot", type=Path, default=PLOT, help="where the sweep is drawn")
    options = parser.parse_args()
    if options.seconds <= WARM_UP:
        parser.error(f"--seconds must be more than the {WARM_UP:.0f} of warm-up")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print_machine()
    print(f"Loads of {options.seconds:.0f} s; rates and shares leave out the first {WARM_UP:.0f}.")
    print("Goodput is answers inside the deadline, over a closed loop on Triton's own port.")
    summary = []
    with scratch() as folder:
        testbed = Testbed(folder, options.seconds, options.seed)
        with testbed.triton:
            for row in (rows[name] for name in options.rows if name in rows):
                for *cells, passed in row(testbed, row.__doc__):
                    summary.append([row.__doc__, *cells, "" if passed is None else met(passed)])
            if "sweep" in options.rows:
                sweep(testbed, options.plot)
    if summary:
        print_table(["Load", "Gateway", "Measured", "Target", "Met"], summary, "Targets")


if __name__ == "__main__":
    main()
