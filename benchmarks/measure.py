"""CPU time and memory of processes, and the Markdown in which results are printed."""

import os
import platform
import re
import statistics
from pathlib import Path

import psutil

MIB = 2**20


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def run_seconds(process):
    """From the scheduler's own count: clock ticks are too coarse for an idle process."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def reset_peak(processes):
    """Resets the peak memory to the current resident size, and returns that size."""
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return peak_bytes(processes)


def peak_bytes(processes):
    """The kernel's own high-water mark, which misses no spike. It includes shared memory."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 for status in statuses)


def spread(values, unit="x"):
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def met(condition):
    return "yes" if condition else "**no**"


def print_machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}.",
        flush=True,
    )


def print_table(head, rows, title=None):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)]
    print(f"\n### {title}\n" if title else "", *lines, "", sep="\n", flush=True)
