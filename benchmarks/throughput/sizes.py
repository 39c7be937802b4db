"""How request size affects the health routes, time, memory, and the gain from shared memory."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import MIB, met, peak_bytes, print_table, reset_peak, spread
from benchmarks.servers import scratch
from benchmarks.throughput.rounds import Side, alternate, ratios
from benchmarks.throughput.work import IMAGE, LARGE, as_binary, as_json, as_lists, triton_for
from tests.support.servers import Gateway

SWEEP_KIB = (4, 16, 32, 64, 128, 256, 512, 2048)
PROPORTION = 12  # ten times the size may cost ten times as much, plus 20% for noise


def _timed(action, *arguments):
    began = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - began, result


def health_while_decoding(_):
    rows = []
    with scratch() as folder, triton_for(folder, "head") as triton, ThreadPoolExecutor() as pool:
        for form in as_json, as_lists:
            work, waits = form("head", 35 * IMAGE), []
            with Gateway(folder / "gateway", triton) as gateway:
                asked = pool.submit(_timed, work.ask, gateway.port)
                while not asked.done():
                    waits += [_timed(gateway.status, check) for check in ("live", "ready")]
                    time.sleep(0.01)
            seconds, answer = asked.result()
            work.check(*answer)
            worst, passed = max(waits)[0], all(status == 200 for _, status in waits)
            label = f"{len(work.body) / 1e6:.0f} MB to {work.path}"
            figures = [f"{seconds:.2f}", len(waits), f"{worst * 1000:.0f}"]
            rows.append([label, *figures, met(worst <= 1 and passed)])
    head = ["Body", "Answered in, s", "Health checks", "Slowest, ms", "All 200 within 1 s"]
    print_table(head, rows, "Health while a large JSON body is decoded")


def _cost(folder, triton, work, rounds):
    """Milliseconds, and MiB above idle, of one request at a time on a new gateway."""
    with Gateway(folder / "gateway", triton) as gateway:
        idle, times = reset_peak(gateway.workers()), []
        for _ in range(rounds + 2):
            seconds, answer = _timed(work.ask, gateway.port)
            work.check(*answer)
            times.append(seconds * 1000)
        return statistics.median(times[2:]), (peak_bytes(gateway.workers()) - idle) / MIB


def ten_times(options):
    rows = []
    for label, model, form, count in (
        ("3 MB JSON in, 1,000 out", "head", as_json, IMAGE),
        ("3 MB JSON in and out", "echo", as_json, IMAGE),
        ("602 KB binary", "echo", as_binary, IMAGE),
        ("11 MB binary", "echo", as_binary, LARGE),
    ):
        with scratch() as folder, triton_for(folder, model) as triton:
            costs = [_cost(folder, triton, form(model, n * count), options.rounds) for n in (1, 10)]
        pairs = list(zip(*costs, strict=True))
        cells = [f"{one:.1f} to {ten:.1f} ({ten / max(one, 0.1):.1f}x)" for one, ten in pairs]
        rows.append([label, *cells, met(all(ten <= PROPORTION * one for one, ten in pairs))])
    head = ["Work", "Time, ms", "Peak above idle, MiB", f"Both within {PROPORTION}x"]
    print_table(head, rows, "At ten times the size")


def shared_memory_sweep(options):
    rows = []
    with (
        scratch() as folder,
        triton_for(folder, "echo") as triton,
        Gateway(folder / "on", triton, shm={"mode": "required", "min_bytes": 1}) as on,
        Gateway(folder / "off", triton, shm={"mode": "off"}) as off,
    ):
        for kib in SWEEP_KIB:
            work, before = as_binary("echo", kib * 256), on.metric("shm_requests_total")
            sides = {"on": Side(work, on), "off": Side(work, off)}
            found = alternate(triton, sides, 8, options.rounds, max(options.seconds // 2, 1))
            if on.metric("shm_requests_total") == before:
                raise RuntimeError(f"shared memory was not used at {kib} KiB")
            rates = [f"{statistics.median(r.rate for r in found[name]):.0f}" for name in sides]
            rows.append([kib, *rates, spread(ratios(found["on"], found["off"]))])
    head = ["KiB each way", "Shared, a second", "Inline, a second", "Shared over inline"]
    print_table(head, rows, "Shared memory by tensor size; binary, 8 connections")
