"""Tenants that contend for one model. Each load yields as those in rows.py do."""

import asyncio
import contextlib
import json
from time import monotonic

from benchmarks.measure import print_table
from benchmarks.overload.generator import MARK, Load, post
from benchmarks.overload.rows import _goodput, _served, _together
from benchmarks.overload.score import Score
from benchmarks.overload.testbed import DEADLINE, INSTANT, SERIAL, Model, json_body
from tests.support.servers import Gateway
from tests.tenants.teams import as_tenant, with_keys

COSTLY = Model("costly", 0, code="costly")
_TENANTS = {"search": {"share": 3}, "batch": {"max_priority": "high"}, "light": {}}


@contextlib.contextmanager
def _gateway(testbed, tenants=_TENANTS, workers=2, **settings):
    folder = testbed.folder / "tenants"
    settings["tenants"] = with_keys(folder, **tenants)
    with Gateway(folder, testbed.triton, workers=workers, **settings) as gateway:
        gateway.wait_until(lambda: gateway.metric("workers") == workers)
        yield gateway


def _callers(gateway, tenant, model, body=None, deadline=DEADLINE, priority="normal"):
    headers = as_tenant(tenant) | {"X-Timeout-Ms": round(deadline * 1000), "X-Priority": priority}
    return Load(gateway.port, post(model.name, body or json_body(), headers), deadline + 0.1)


def _share(figure, share, wanted):
    return figure, f"{share:.1%}", f"{wanted:.0%} ± 8", abs(share - wanted) <= 0.08


def shares(testbed, title):
    """Two workers; shares of 3 and 1 offer 100 and 400 a second, and a third tenant 4"""
    capacity, seconds = testbed.capacity(SERIAL), 3 * testbed.seconds
    offered = {"search": (100, "normal"), "batch": (400, "high"), "light": (4, "normal")}
    with _gateway(testbed) as gateway:
        loads = {n: _callers(gateway, n, SERIAL, priority=p) for n, (_, p) in offered.items()}
        seeds = enumerate(loads, testbed.seed)
        _together(*(loads[name].poisson(offered[name][0], seconds, seed) for seed, name in seeds))
    testbed.drain(SERIAL)
    scores = {name: Score([load], seconds, DEADLINE) for name, load in loads.items()}
    rows = [
        [name, *offered[name], f"{s.rate:.1f}", f"{s.served:.1%}", f"{s.served_ms:.0f}"]
        for name, s in scores.items()
    ]
    head = ["Tenant", "Offered", "Priority", "Served a second", "Served", "Served p50, ms"]
    print_table(head, rows, f"{title} (capacity {capacity:.0f} a second)")
    first, second = scores["search"].rate, scores["batch"].rate
    yield _share("the first tenant's part of the two", first / (first + second), 0.75)
    yield _served(scores["light"], 0.97, "served to the third tenant")
    yield _goodput(Score(list(loads.values()), seconds, DEADLINE), capacity, 0.9)


def shares_of_time(testbed, title):
    """Two workers; shares of 3 and 1, and the second tenant's requests take 5 times as long"""
    costs = {"search": 0.02, "batch": 0.1}

    def body(cost):
        tensor = {"name": "X", "datatype": "FP32", "shape": [1, 2], "data": [MARK, cost]}
        return json.dumps({"inputs": [tensor]}).encode()

    with testbed.another("costly", COSTLY) as own, _gateway(own) as gateway:
        loads = {n: _callers(gateway, n, COSTLY, body(cost), 60) for n, cost in costs.items()}
        _together(*(load.closed_loop(16, 2 * testbed.seconds) for load in loads.values()))
    time = {n: Score([loads[n]], 2 * testbed.seconds).rate * cost for n, cost in costs.items()}
    yield _share("the first tenant's part of the time", time["search"] / sum(time.values()), 0.75)


def flood_of_bytes(testbed, title):
    """One tenant sends 1 MB bodies past a budget of 16 MiB, and another 4 of them a second"""
    body = json_body().ljust(2**20)
    with _gateway(testbed, limits={"max_queued_bytes": "16MiB"}) as gateway:
        flood = _callers(gateway, "batch", SERIAL, body, 10, "high")
        light = _callers(gateway, "light", SERIAL, body, 2)
        seconds, seed = testbed.seconds, testbed.seed
        _together(flood.poisson(150, seconds, seed), light.poisson(4, seconds, seed + 1))
        refused = gateway.metric("shed_total", reason="bytes")
    testbed.drain(SERIAL)
    yield "refusals for lack of room", f"{refused:.0f}", "some", refused > 0
    yield _served(Score([light], seconds, 2), 0.97, "served to the other tenant")


def rate(testbed, title):
    """Two workers; a tenant with 100 requests a second offers 400, for 6 s"""
    with _gateway(testbed, {"capped": {"requests_per_second": 100}}) as gateway:
        (load,) = _together(_callers(gateway, "capped", INSTANT).poisson(400, 6, testbed.seed))
    served = Score([load], 6, warm_up=0).rate
    yield "served a second, with the burst", f"{served:.0f}", "100 ± 20", abs(served - 100) <= 20


def many_tenants(testbed, title):
    """The worker's CPU time for a request, at 500 a second"""

    async def measure(gateway, names):
        loads = [_callers(gateway, name, INSTANT, deadline=5) for name in names]
        idle, began = [], monotonic()
        for load in loads:
            load.idle = idle  # the same connections, however many tenants there are
        async with asyncio.TaskGroup() as group:
            for turn in range(int(500 * testbed.seconds)):
                await asyncio.sleep(max(began + turn / 500 - monotonic(), 0))
                group.create_task(loads[turn % len(loads)].send_one(monotonic()))
        loads[0].finish()
        return sum(sample.outcome == "ok" for load in loads for sample in load.samples)

    costs = {}
    for _ in range(3):
        for count, senders in (2, 2), (1000, 2), (1000, 1000):
            names = [f"team{number}" for number in range(count)]
            with _gateway(testbed, {name: {} for name in names}, workers=1) as gateway:
                (worker,) = gateway.workers()
                _together(measure(gateway, names[:senders]))  # each tenant's first request
                before = sum(worker.cpu_times()[:2])
                (served,) = _together(measure(gateway, names[:senders]))
                cost = (sum(worker.cpu_times()[:2]) - before) / served * 1e6
            costs[count, senders] = min(cost, costs.get((count, senders), cost))
    rows = [[*case, f"{cost:.0f}"] for case, cost in costs.items()]
    print_table(["Tenants", "Of them sending", "µs, the least of 3 runs"], rows, title)
    for senders in 2, 1000:
        ratio = costs[1000, senders] / costs[2, 2]
        yield f"1,000 tenants over two, {senders} sending", f"{ratio:.2f}x", "≤ 1.1x", ratio <= 1.1


ROWS = [shares, shares_of_time, flood_of_bytes, rate, many_tenants]
