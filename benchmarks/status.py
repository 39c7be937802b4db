"""Times GET /status with 200 busy models, and measures what open pages cost inference."""

import argparse
import contextlib
import http.client
import json
import statistics
import threading
import time

from benchmarks.measure import cpu_seconds, met, print_machine, print_table, spread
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


@contextlib.contextmanager
def open_pages(gateway, count):
    closed = threading.Event()

    def refresh():
        with connect(gateway) as connection:
            while not closed.wait(REFRESH / count):
                timed(connection, "GET", "/status", "ops")

    thread = threading.Thread(target=refresh if count else None)
    thread.start()
    try:
        yield
    finally:
        closed.set()
        thread.join()


def one_caller(gateway, model, pages, seconds):
    """Its rate, its p99, and the gateway's CPU time for each request."""
    workers, ms = gateway.workers(), []
    with open_pages(gateway, pages), connect(gateway) as connection:
        cpu, began = cpu_seconds(workers), time.monotonic()
        while time.monotonic() < began + seconds:
            ms.append(infer(connection, model, "ops"))
    p99 = statistics.quantiles(ms, n=100)[-1]
    return len(ms) / seconds, p99, (cpu_seconds(workers) - cpu) / len(ms)


def cost_of_pages(gateway, model, rounds):
    found = [
        {n: one_caller(gateway, model, n, 2 * REFRESH) for n in (0, 1, 20)} for _ in range(rounds)
    ]
    rows = [
        [pages, *(spread([each[pages][n] / each[0][n] for each in found]) for n in range(3))]
        for pages in (1, 20)
    ]
    head = ["Open pages", "Requests a second", "p99", "Gateway's CPU for each request"]
    print_table(head, rows, "Inference, compared with no open page")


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
            cost_of_pages(gateway, next(iter(sources)), options.rounds)


if __name__ == "__main__":
    main()
