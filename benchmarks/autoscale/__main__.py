"""Usage: python -m benchmarks.autoscale [loop] [readings]"""

import argparse

from benchmarks.autoscale import loop, readings
from benchmarks.servers import scratch

PARTS = {"loop": loop.run, "readings": readings.run}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    misses = []
    for part in arguments.parts or PARTS:
        with scratch() as folder:
            misses += PARTS[part](folder, arguments.seed)
    raise SystemExit("\n".join(misses) or 0)


main()
