"""Uneven replicas, deadlines, costs and arrivals. Each yields as those in rows.py do."""

import asyncio
import contextlib
import json
import re
import time

import uvloop

from benchmarks.measure import print_table
from benchmarks.overload.generator import MARK, Load, post
from benchmarks.overload.rows import SIDES, _goodput, _served, _show, _together
from benchmarks.overload.score import WARM_UP, Score
from benchmarks.overload.testbed import (
    BATCHING,
    DEADLINE,
    GATEWAY,
    HAPROXY,
    SERIAL,
    TRITON,
    Model,
    callers,
)
from benchmarks.servers import haproxy
from tests.support.servers import Gateway

FOUR, SLOW = Model("four", 0.02, instances=4), Model("slow", 0.2)
COSTLY = Model("costly", 0, instances=4, code="costly")
COSTS = {0.001: 0.95, 0.2: 0.04, 2.0: 0.01}  # seconds, and their share of the requests
BLOCKING, ENGINE = Model("blocking", 0.2, code="streaming"), Model("engine", 5, code="streaming")


def slow_replica(testbed, title):
    """One of two replicas turns 10x slower; 100 a second with 150 ms deadlines"""
    deadline, seconds, scores = 0.15, WARM_UP + testbed.seconds, {}

    async def slow_down():
        await asyncio.sleep(WARM_UP)
        second.set_pace(FOUR, 10 * FOUR.pace)

    with testbed.another("one", FOUR) as first, testbed.another("other", FOUR) as second:
        tritons, folder = (first.triton, second.triton), testbed.folder / "front"
        fronts = {
            GATEWAY: lambda: Gateway(folder, *tritons),
            TRITON: contextlib.nullcontext,  # callers pick a replica at random
            HAPROXY: lambda: haproxy(folder, *tritons, maxconn=FOUR.instances, queue_ms=100),
        }
        for side, front in fronts.items():
            with front() as server:
                ports = [server.port] * 2 if server else [each.http_port for each in tritons]
                loads = [callers(port, FOUR, deadline) for port in ports]
                seeded = enumerate(loads, testbed.seed)
                _together(slow_down(), *(load.poisson(50, seconds, seed) for seed, load in seeded))
            second.drain(FOUR)
            scores[side] = Score(loads, seconds, deadline)
    _show(title, scores)
    yield _served(scores[GATEWAY], 0.97)


def mixed_deadlines(testbed, title):
    """100 callers with 30 s keep a model full, and 10 a second have 500 ms"""
    scores = {}
    for side in SIDES:
        with testbed.port(side, SERIAL, deadline=30) as port:
            patient, hurried = callers(port, SERIAL, 30), callers(port, SERIAL)
            _together(
                patient.closed_loop(100, testbed.seconds),
                hurried.poisson(10, testbed.seconds, testbed.seed),
            )
        scores[f"{side}: 500 ms"] = Score([hurried], testbed.seconds, DEADLINE, warm_up=0)
        scores[f"{side}: 30 s"] = Score([patient], testbed.seconds, 30, warm_up=0)
    _show(title, scores, testbed.capacity(SERIAL))
    yield _served(scores[f"{GATEWAY}: 500 ms"], 0.95, "served, of those with 500 ms")
    yield _served(scores[f"{GATEWAY}: 30 s"], 1, "served, of those with 30 s")


def mixed_costs(testbed, title):
    """Costs of 1 ms, 200 ms and 2 s on four instances; 100 a second with 10 s deadlines"""
    deadline, seconds, scores = 10, 3 * testbed.seconds, {}

    def load(port, cost):
        tensor = {"name": "X", "datatype": "FP32", "shape": [1, 2], "data": [MARK, cost]}
        body = json.dumps({"inputs": [tensor]}).encode()
        return Load(port, post(COSTLY.name, body, {"X-Timeout-Ms": deadline * 1000}), deadline + 1)

    with testbed.another("costs", COSTLY) as own:
        for side in SIDES:
            with own.port(side, COSTLY, deadline=deadline) as port:
                loads = {load(port, cost): 100 * share for cost, share in COSTS.items()}
                seeded = enumerate(loads.items(), testbed.seed)
                _together(*(each.poisson(rate, seconds, seed) for seed, (each, rate) in seeded))
            scores[side] = Score(list(loads), seconds, deadline, warm_up=0)
    _show(title, scores)
    yield _served(scores[GATEWAY], 0.98)


def burst(testbed, title):
    """300 requests at once with 1 s deadlines, after 15 s of rest"""
    scores = {}
    for side in SIDES:
        with testbed.port(side, SERIAL, deadline=1) as port:
            _together(callers(port, SERIAL, 1).poisson(100, 2, testbed.seed))
            testbed.drain(SERIAL)
            time.sleep(15 if side == GATEWAY else 0)  # the others remember nothing
            load = uvloop.run(callers(port, SERIAL, 1).at_once(300))
        scores[side] = Score([load], 1, 1, warm_up=0)
    _show(title, scores, testbed.capacity(SERIAL))
    refusal = scores[GATEWAY].refusal_ms
    yield "median refusal", f"{refusal:.0f} ms", "≤ 400 ms", refusal <= 400
    yield "served in time", f"{scores[GATEWAY].served * 300:.0f}", "", None


def large_batch(testbed, title):
    """One request of 20,000 items, which take 50 s, with a 5 s deadline"""

    def send(rows):
        began = time.monotonic()
        word = {"X-Split-Batch": "true"}
        reply = gateway.infer(BATCHING.name, {"X": [[MARK]] * rows}, word, timeout_ms=5000)
        return reply, (time.monotonic() - began) * 1000

    with testbed.gateway(BATCHING) as gateway:
        refusal, ms = send(20_000)
        fit = re.search(r"about (\d+) items would fit", refusal.text)
        again = fit and send(int(fit[1]))[0].status_code
    print_table(
        ["Status", "After, ms", "Reply"], [[refusal.status_code, round(ms), refusal.text]], title
    )
    early = refusal.status_code == 429 and ms <= 1000
    yield "the refusal", f"{refusal.status_code} after {ms:.0f} ms", "429 within 1 s", early
    yield "as many items as it says would fit", f"{fit and fit[1]}: {again}", "200", again == 200


def many_streams(testbed, title):
    """More streams at once than can start within their 2 s"""
    scores, body = {}, json.dumps({"X": MARK}).encode()
    with testbed.another("streams", BLOCKING, ENGINE) as own:
        for model, count in (BLOCKING, 100), (ENGINE, 600):
            request = post(model.name, body, {"X-Timeout-Ms": 2000}, route="generate_stream")
            with Gateway(own.folder / "gateway", own.triton) as gateway:
                for which in "first", "second":  # at the first, no stream has shown its length
                    load = Load(gateway.port, request, 30, b"%.1f" % MARK)
                    score = Score([uvloop.run(load.at_once(count))], 1, warm_up=0)
                    scores[f"the {which} {count} on the {model.name} model"] = score
    _show(title, scores)
    for case, score in scores.items():
        measured = f"{score.lost:.1%} time out; refusals in {score.refusal_ms:.0f} ms"
        yield case, measured, "≤ 2% time out", score.lost <= 0.02


def flood(testbed, title):
    """100x on a model that takes 200 ms, with a 1 s deadline"""
    with testbed.another("flood", SLOW, seconds=2 * testbed.seconds) as own:
        scores = {side: own.offer(side, SLOW, 100, deadline=1) for side in SIDES}
        _show(title, scores, own.capacity(SLOW))
        yield _goodput(scores[GATEWAY], own.capacity(SLOW), 0.95)


ROWS = [flood, slow_replica, mixed_deadlines, mixed_costs, burst, large_batch, many_streams]
