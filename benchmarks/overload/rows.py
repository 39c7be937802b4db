"""The loads. Each prints its table, and yields (figure, measured, target, whether it is met)."""

import asyncio
import math

import uvloop

from benchmarks.measure import print_table
from benchmarks.overload.score import Score
from benchmarks.overload.testbed import (
    BATCHING,
    DEADLINE,
    GATEWAY,
    HAPROXY,
    SERIAL,
    TRITON,
    callers,
)

SIDES = (GATEWAY, TRITON, HAPROXY)
SLOWER = 5


def _show(title, scores, capacity=None):
    """With no capacity, it shows the share of the requests that were served in time."""

    def ms(value):
        return "" if math.isnan(value) else f"{value:.1f}"

    head = [
        "Side",
        "Goodput" if capacity else "Served",
        "Shed",
        "Neither",
        "Served p50, ms",
        "Refusal p50, ms",
    ]
    rows = [
        [
            side,
            f"{score.rate / capacity if capacity else score.served:.1%}",
            *(f"{share:.1%}" for share in (score.shed, score.lost)),
            *map(ms, (score.served_ms, score.refusal_ms, score.lateness_ms)),
            ", ".join(f"{name} {count}" for name, count in score.outcomes.most_common()),
        ]
        for side, score in scores.items()
    ]
    head += ["Generator's lateness p99, ms", "All outcomes"]
    print_table(head, rows, f"{title} (capacity {capacity:.0f} a second)" if capacity else title)


def _goodput(score, capacity, target):
    share = score.rate / capacity
    return "goodput", f"{share:.1%}", f"≥ {target:.0%}", share >= target


def _served(score, target, figure="served in time"):
    return figure, f"{score.served:.1%}", f"≥ {target:.0%}", score.served >= target


def _lost(score):
    return "neither served in time nor shed", f"{score.lost:.1%}", "≤ 2%", score.lost <= 0.02


def _no_refusal(score):
    others = score.outcomes.total() - score.outcomes["ok"]
    return "refused or failed", f"{others} of {score.outcomes.total()}", "0", others == 0


def _together(*coroutines):
    async def run():
        return await asyncio.gather(*coroutines)

    return uvloop.run(run())


def serial(testbed, title):
    """10x on a model that runs one at a time; 2 workers"""
    scores = {side: testbed.offer(side, SERIAL, 10, workers=2) for side in SIDES}
    _show(title, scores, testbed.capacity(SERIAL))
    ours = scores[GATEWAY]
    yield _goodput(ours, testbed.capacity(SERIAL), 0.95)
    yield _lost(ours)
    yield "median refusal", f"{ours.refusal_ms:.1f} ms", "≤ 10 ms", ours.refusal_ms <= 10


def batching(testbed, title):
    """2x on a model that takes 40 ms for any batch up to 16"""
    scores = {side: testbed.offer(side, BATCHING, 2) for side in SIDES}
    _show(title, scores, testbed.capacity(BATCHING))
    yield _goodput(scores[GATEWAY], testbed.capacity(BATCHING), 0.95)
    yield _lost(scores[GATEWAY])


def hangup(testbed, title):
    """4x from callers that name no deadline and hang up after 500 ms"""
    scores = {side: testbed.offer(side, SERIAL, 4, named=False) for side in SIDES}
    _show(title, scores, testbed.capacity(SERIAL))
    yield _goodput(scores[GATEWAY], testbed.capacity(SERIAL), 0.9)


def light(testbed, title):
    """60% load with a 1 s deadline"""
    score = testbed.offer(GATEWAY, SERIAL, 0.6, deadline=1)
    _show(title, {GATEWAY: score}, testbed.capacity(SERIAL))
    yield _no_refusal(score)


def patient(testbed, title):
    """64 patient clients in a closed loop"""
    scores = {side: testbed.saturate(side, SERIAL, 64) for side in (GATEWAY, HAPROXY)}
    _show(title, scores, testbed.capacity(SERIAL))
    yield _no_refusal(scores[GATEWAY])


def batches(testbed, title):
    """64 clients on the batching model"""
    scores = {side: testbed.saturate(side, BATCHING, 64) for side in SIDES}
    _show(title, scores, testbed.capacity(BATCHING))
    ratio = scores[GATEWAY].rate / scores[TRITON].rate
    yield f"throughput over {TRITON}", f"{ratio:.2f}x", "≥ 0.93x", ratio >= 0.93


def slowdown(testbed, title):
    """2x on a model that turns 5x slower, then recovers"""
    phase = max(testbed.seconds * 0.75, 5)
    fast, slow = testbed.capacity(SERIAL), testbed.capacity(SERIAL, SLOWER)
    changes = {"slowing": (4, slow), "recovering": (4 + phase, fast)}
    seconds, found = 4 + 2 * phase, {}

    async def change_pace():
        for pause, pace in (4, SERIAL.pace * SLOWER), (phase, SERIAL.pace):
            await asyncio.sleep(pause)
            testbed.set_pace(SERIAL, pace)

    for side in GATEWAY, HAPROXY:
        with testbed.port(side, SERIAL) as port:
            load = callers(port, SERIAL)
            _together(load.poisson(2 * fast, seconds, testbed.seed), change_pace())
        score = Score([load], seconds, DEADLINE)
        found[side] = [score.recovery(at, at + phase, 0.85 * rate) for at, rate in changes.values()]

    def text(wait):
        return "never" if math.isinf(wait) else f"{wait:.1f} s"

    figures = [f"goodput above 85% after {change}" for change in changes]
    print_table(["Side", *figures], [[side, *map(text, found[side])] for side in found], title)
    for figure, wait in zip(figures, found[GATEWAY], strict=True):
        yield figure, text(wait), "≤ 3 s", wait <= 3


def two_gateways(testbed, title):
    """10x through two gateways before one Triton"""
    capacity = testbed.capacity(SERIAL)
    with testbed.gateway(SERIAL, "first") as first, testbed.gateway(SERIAL, "second") as second:
        loads = {"first": callers(first.port, SERIAL), "second": callers(second.port, SERIAL)}
        seeded = enumerate(loads.values(), testbed.seed)
        _together(*(load.poisson(5 * capacity, testbed.seconds, seed) for seed, load in seeded))
    scores = {name: Score([load], testbed.seconds, DEADLINE) for name, load in loads.items()}
    scores["both"] = Score(list(loads.values()), testbed.seconds, DEADLINE)
    _show(title, scores, capacity)
    share = scores["first"].rate / scores["both"].rate
    yield "the first one's share", f"{share:.0%}", "40% to 60%", 0.4 <= share <= 0.6
    yield _goodput(scores["both"], capacity, 0.95)
    yield _lost(scores["both"])


ROWS = [serial, batching, hangup, light, patient, batches, slowdown, two_gateways]
