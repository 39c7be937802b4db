"""Runs wrk against several sides in alternating rounds."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import MIB, cpu_seconds, peak_bytes, reset_peak
from benchmarks.servers import program
from benchmarks.throughput.work import Work
from tests.support.servers import Server


@dataclass
class Side:
    work: Work
    front: Server | None = None  # None for Triton's own port


@dataclass
class Round:
    rate: float
    p50_ms: float
    p99_ms: float
    front_cpu_ms: float
    triton_cpu_ms: float
    peak_mib: float  # of the front, or of tritonserver where there is none


def alternate(triton, sides, connections, rounds, seconds):
    """Returns each side's rounds. The order is reversed every round, so drift favours no side."""
    results, order = {name: [] for name in sides}, list(sides)
    for side in sides.values():
        one_round(triton, side, connections, seconds=1)  # to warm up
    for _ in range(rounds):
        for name in order:
            results[name].append(one_round(triton, sides[name], connections, seconds))
            if not results[name][-1].rate:
                raise RuntimeError(f"{name} answered nothing in {seconds} s; raise --seconds")
        order.reverse()
    return results


def ratios(ours, theirs):
    return [a.rate / b.rate for a, b in zip(ours, theirs, strict=True)]


def one_round(triton, side, connections, seconds):
    work, port = side.work, side.front.port if side.front else triton.http_port
    front, back = side.front.family() if side.front else [], triton.family()
    watched = front or [triton.server()]
    body = triton.folder / "body"
    body.write_bytes(work.body)
    command = [program("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=20s"]
    command += [f"-H{name}: {value}" for name, value in work.headers.items()]
    command += ["-s", Path(__file__).with_name("post.lua"), f"http://127.0.0.1:{port}{work.path}"]

    reset_peak(watched)
    front_cpu, back_cpu = cpu_seconds(front), cpu_seconds(back)
    with subprocess.Popen([*command, "--", body], stdout=subprocess.PIPE) as wrk:
        time.sleep(seconds / 2)
        under_load = work.ask(port)
        result = json.loads(wrk.communicate()[0].splitlines()[-1])
    front_cpu, back_cpu = cpu_seconds(front) - front_cpu, cpu_seconds(back) - back_cpu
    peak = peak_bytes(watched)

    work.check(*under_load)
    work.check(*work.ask(port))  # this also waits out what wrk abandoned
    count = result["requests"]
    # Batching changes a model's rounding, so the length of an inexact answer varies.
    least_bytes = count * len(under_load[1]) * (0.9 if work.tolerance else 1)
    if result["errors"] or result["bytes"] < least_bytes:
        raise RuntimeError(f"failed or short answers from {side.front or triton}: {result}")
    return Round(
        rate=count / result["seconds"],
        p50_ms=result["p50_ms"],
        p99_ms=result["p99_ms"],
        front_cpu_ms=1000 * front_cpu / (count + 1),
        triton_cpu_ms=1000 * back_cpu / (count + 1),
        peak_mib=peak / MIB,
    )
