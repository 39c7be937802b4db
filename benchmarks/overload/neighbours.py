"""Callers who get in each other's way: large beside small, and bad beside good."""

import asyncio
import json
import time

from benchmarks.overload.generator import MARK, Load, post
from benchmarks.overload.rows import _served, _show, _together
from benchmarks.overload.score import Score
from benchmarks.overload.testbed import BATCHING, GATEWAY, TRITON, Model, callers, json_body

BY_ROW = Model("by_row", 0.002, 64, code="by_size")
BY_SIZE = Model("by_size", 0.01, code="by_size")
BULK_ROWS = 8000


def bulk_and_hurried(testbed, title):
    """8,000 rows of 2 ms at low priority, and 10 callers a second with 150 ms"""
    deadline, seconds, took = 0.15, 12, []

    def bulk():
        headers, began = {"X-Priority": "low", "X-Split-Batch": "true"}, time.monotonic()
        gateway.infer(BY_ROW.name, {"X": [[MARK]] * BULK_ROWS}, headers).raise_for_status()
        took.append(time.monotonic() - began)

    async def later():
        await asyncio.sleep(1)
        await hurried.poisson(10, seconds, testbed.seed)

    with testbed.another("bulk", BY_ROW) as own, own.gateway(BY_ROW) as gateway:
        headers = {"X-Timeout-Ms": round(deadline * 1000), "X-Priority": "high"}
        hurried = Load(gateway.port, post(BY_ROW.name, json_body(), headers), 1)
        _together(asyncio.to_thread(bulk), later())
    _show(title, {GATEWAY: (score := Score([hurried], seconds, deadline, warm_up=0))})
    yield _served(score, 0.95, "served, of those with 150 ms")
    rate = BULK_ROWS * BY_ROW.pace / took[0]
    yield "the bulk work, of the model's rate", f"{rate:.0%}", "≥ 70%", rate >= 0.7


def cost_by_size(testbed, title):
    """40 a second of 10 ms and 10 of 300 ms, whose size shows that; all with 1 s"""
    seconds = 2 * testbed.seconds
    with testbed.another("sizes", BY_SIZE) as own, own.gateway(BY_SIZE) as gateway:
        short, long = (callers(gateway.port, BY_SIZE, 1, count=count) for count in (1, 30))
        _together(
            short.poisson(40, seconds, testbed.seed), long.poisson(10, seconds, testbed.seed + 1)
        )
    scores = {"10 ms": Score([short], seconds, 1), "300 ms": Score([long], seconds, 1)}
    _show(title, scores)
    yield _served(scores["10 ms"], 0.9, "served, of the short ones")
    lost = Score([short, long], seconds, 1).lost
    yield "timed out", f"{lost:.1%}", "< 2%", lost < 0.02
    useful = 0.01 * scores["10 ms"].rate + 0.3 * scores["300 ms"].rate
    yield "the model's time that was useful", f"{useful:.0%}", "≥ 75%", useful >= 0.75


def bad_beside_good(testbed, title):
    """10 bad requests a second share batches with 40 good ones, on a model that is not merged"""
    seconds, scores = 2 * testbed.seconds, {}
    for side in GATEWAY, TRITON:
        with testbed.port(side, BATCHING) as port:
            tensor = {"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [-1]}
            bad = Load(port, post(BATCHING.name, json.dumps({"inputs": [tensor]}).encode(), {}), 9)
            good = callers(port, BATCHING, 2)
            _together(
                good.poisson(40, seconds, testbed.seed), bad.poisson(10, seconds, testbed.seed + 1)
            )
        scores[side] = Score([good], seconds, 2, warm_up=0)
    _show(title, scores)
    yield _served(scores[GATEWAY], 0.99, "served, of the good ones")


ROWS = [bulk_and_hurried, cost_by_size, bad_beside_good]
