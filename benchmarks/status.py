"""Times GET /status with 200 busy models, and measures what open pages cost inference."""

import argparse
import contextlib
import http.client
import json
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import cpu_seconds, met, print_machine, print_table
from benchmarks.servers import scratch
from tests.frontends.status.many import many_models
from tests.support.servers import FEW_THREADS, Gateway, Triton
from tests.tenants.teams import as_tenant, with_keys

REFRESH = 2.0  # as the page does


def timed(connection, method, path, tenant, body=None):
    began = time.perf_counter()
    connection.request(method, path, body, as_tenant(tenant, **{"Accept-Encoding": "gzip"}))
    reply = connection.getresponse()
    size = len(reply.read())
    assert reply.status == 200, reply.status
    return 1000 * (time.perf_counter() - began), size


def connect(gateway):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port))


def infer(connection, model, tenant):
    body = json.dumps({"model": model, "inputs": {"X": [1.0]}})
    return timed(connection, "POST", "/infer", tenant, body)[0]


def time_status(gateway, names, tenants, rounds):
    """Every tenant has used every model. The calls are too far apart to share a body."""
    times = {"ops": [], tenants[0]: []}
    for _ in range(rounds):
        for tenant in tenants:
            with connect(gateway) as connection:
                for name in names:
                    infer(connection, name, tenant)
        for _ in range(3):
            time.sleep(1.1)
            for tenant, found in times.items():
                with connect(gateway) as connection:
                    found.append(timed(connection, "GET", "/status", tenant))
    rows = []
    for caller, found in zip(("An admin", "A tenant"), times.values(), strict=True):
        ms = [each for each, _ in found]
        middle, size = statistics.median(ms), f"{found[-1][1] / 1000:.0f} kB"
        rows.append([caller, f"{middle:.1f} ms", f"{max(ms):.1f} ms", size, met(max(ms) < 50)])
    print_table(
        ["Caller", "Median", "Longest", "With gzip", "Always under 50 ms"], rows, "GET /status"
    )


def refresh_once(gateway, pages):
    """Spreads one refresh of each page over the time between refreshes."""
    began = time.monotonic()
    with connect(gateway) as connection:
        for n in range(pages):
            time.sleep(max(began + n * REFRESH / pages - time.monotonic(), 0))
            timed(connection, "GET", "/status", "ops")


def cost_of_pages(gateway, model, rounds):
    """The cases take short turns on one connection, so that all meet the same worker and noise."""
    ms, cpu, workers = {0: [], 1: [], 20: []}, Counter(), gateway.workers()
    with connect(gateway) as connection, ThreadPoolExecutor(1) as pool:
        for turn in range(rounds):
            for pages in sorted(ms, reverse=turn % 2):
                cpu[pages] -= cpu_seconds(workers)
                refreshing, began = pool.submit(refresh_once, gateway, pages), time.monotonic()
                while time.monotonic() < began + REFRESH:
                    ms[pages].append(infer(connection, model, "ops"))
                refreshing.result()
                cpu[pages] += cpu_seconds(workers)
    seconds = rounds * REFRESH
    rows = [
        [
            pages,
            f"{len(times) / seconds:.0f}",
            *(f"{statistics.quantiles(times, n=100)[n]:.1f} ms" for n in (49, 98)),
            f"{cpu[pages] / seconds:.0%}",
        ]
        for pages, times in ms.items()
    ]
    head = ["Open pages", "Requests a second", "p50", "p99", "Gateway's CPU"]
    print_table(head, rows, "One caller's inference")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--tenants", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_machine()
    sources, names = many_models(options.models), [f"team{n}" for n in range(options.tenants)]
    with scratch() as folder:
        tenants = with_keys(folder / "gateway", ops={"admin": True}, **{name: {} for name in names})
        with (
            Triton(folder / "triton", sources, FEW_THREADS) as triton,
            Gateway(
                folder / "gateway", triton, workers=options.workers, tenants=tenants
            ) as gateway,
        ):
            time_status(gateway, list(sources), names, options.rounds)
            cost_of_pages(gateway, next(iter(sources)), 3 * options.rounds)


if __name__ == "__main__":
    main()
