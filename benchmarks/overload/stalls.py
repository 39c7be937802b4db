"""Loads that use up the gateway's own memory or CPU. They yield figures as those in rows.py do."""

import asyncio
import contextlib
import json
import socket

import numpy as np
import uvloop

from benchmarks.measure import MIB, cpu_seconds, peak_bytes, print_table, reset_peak
from benchmarks.overload.generator import MARK, Load, post
from benchmarks.overload.rows import SIDES, SLOWER, _goodput, _no_refusal, _show, _together
from benchmarks.overload.score import WARM_UP, Score, percentile_ms
from benchmarks.overload.testbed import (
    DEADLINE,
    GATEWAY,
    HAPROXY,
    INSTANT,
    SERIAL,
    callers,
    json_body,
    patient_callers,
)
from benchmarks.servers import add_model, haproxy
from gateway.config.settings import Limits
from tests.support.client import fp32_request
from tests.support.servers import Gateway, Triton

MEMORY_CONSTANT_MIB = 128
HEAVY_FLOATS = 40_000
REPLY_BYTES = 20_000_000
SMALL_RATE = 20  # a second, from the callers that must not suffer


def _connect(port):
    return socket.create_connection(("127.0.0.1", port))


def _ask_for(floats, binary):
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [floats]}
    body = {"inputs": [tensor], "parameters": {"binary_data_output": binary}}
    return post("filler", json.dumps(body).encode(), {})


def _served(load):
    good = [sample.latency for sample in load.samples if sample.outcome == "ok"]
    return f"{len(good)} of {len(load.samples)}", f"{percentile_ms(good, 100):.0f}"


@contextlib.contextmanager
def _with_filler(folder, side):
    """Yields a port, and the processes that hold its replies. A new Triton holds none yet."""
    triton = Triton(folder / "triton", {})
    add_model(triton, "filler", "filler", [1], [-1], "max_batch_size: 1")
    add_model(triton, "other", "mirror", [1], [1], "max_batch_size: 1")
    with triton:
        if side == GATEWAY:
            with Gateway(folder / "gateway", triton, limits={"max_queued_bytes": "256MiB"}) as ours:
                yield ours.port, ours.workers()
        elif side == HAPROXY:
            with haproxy(folder / "haproxy", triton, maxconn=2, queue_ms=30_000) as peer:
                yield peer.port, [*peer.family(), triton.server()]
        else:
            yield triton.http_port, [triton.server()]


def unread_replies(testbed, title):
    """50 callers never read their 20 MB replies; a budget of 256 MiB"""
    table = []
    for index, (side, binary) in enumerate([(GATEWAY, False), *((side, True) for side in SIDES)]):
        form, floats = ("binary", REPLY_BYTES // 4) if binary else ("JSON", REPLY_BYTES // 10)
        with (
            _with_filler(testbed.folder / f"unread-{index}", side) as (port, processes),
            contextlib.ExitStack() as stack,
        ):
            reset_peak(processes)
            for _ in range(50):
                stack.enter_context(_connect(port)).sendall(_ask_for(floats, binary))
            other = Load(port, post("other", json_body(), {}), 20)
            same = Load(port, _ask_for(1, binary), 20, b'"Y"')
            _together(
                other.poisson(SMALL_RATE, testbed.seconds, testbed.seed),
                same.poisson(SMALL_RATE / 10, testbed.seconds, testbed.seed),
            )
            peak = peak_bytes(processes) / MIB
        table.append([side, form, f"{peak:.0f}", *_served(other), *_served(same)])
        if side == GATEWAY:
            yield f"the worker's peak memory, {form}", f"{peak:.0f} MiB", "< 600 MiB", peak < 600
            yield _no_refusal(Score([other, same], testbed.seconds))
    head = ["Side", "Replies", "Peak memory, MiB", "Served, other model", "Slowest, ms"]
    print_table([*head, "Served, same model", "Slowest, ms"], table, title)


async def _upload_slowly(port, priority, seconds):
    """Sends 100 KiB a second, which is enough for limits.upload_timeout_ms."""
    headers = {"Content-Length": 128 * MIB, "X-Priority": priority}
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(post(INSTANT.name, b"", headers))
    for _ in range(round(seconds * 10)):
        if not writer.is_closing():
            writer.write(b" " * 10 * 1024)
        await asyncio.sleep(0.1)
    writer.transport.abort()


def slow_uploads(testbed, title):
    """4 callers declare 128 MiB each, and send it slowly"""
    table, seconds = [], testbed.seconds
    body = fp32_request(np.full((1, 8_000_000), MARK), parameters={"binary_data_output": False})
    upload = post(INSTANT.name, body["content"], body["headers"])
    for side, priority in [(GATEWAY, "high"), *((side, "normal") for side in SIDES)]:
        with testbed.port(side, INSTANT) as port:
            small, large = callers(port, INSTANT, deadline=2), Load(port, upload, 5)
            _together(
                *(_upload_slowly(port, priority, seconds) for _ in range(4)),
                small.poisson(SMALL_RATE, seconds, testbed.seed),
                large.poisson(1, seconds, testbed.seed),
            )
        table.append([side, priority, *_served(small), *_served(large)])
        if side == GATEWAY:
            figure, *rest = _no_refusal(Score([small], seconds))
            yield f"small requests {figure}, at {priority} priority", *rest
    head = ["Side", "Their priority", "Served, small", "Slowest, ms", "Served, 32 MB"]
    print_table([*head, "Slowest, ms"], table, title)


def uploads(testbed, title):
    """200 clients uploading 10 MB each to a slow model"""
    body = fp32_request(np.full((1, 2_500_000), MARK), parameters={"binary_data_output": False})
    request = post(SERIAL.name, body["content"], body["headers"])
    capacity = testbed.capacity(SERIAL, SLOWER)
    with testbed.gateway(SERIAL) as gateway:
        testbed.set_pace(SERIAL, SERIAL.pace * SLOWER)
        idle = reset_peak(gateway.workers())
        load = uvloop.run(Load(gateway.port, request, 60).closed_loop(200, testbed.seconds))
        grown = (peak_bytes(gateway.workers()) - idle) / MIB
    score, budget = Score([load], testbed.seconds), Limits().max_queued_bytes // MIB
    _show(title, {GATEWAY: score}, capacity)
    passed = score.outcomes["ok"] > 0 and grown <= budget + MEMORY_CONSTANT_MIB
    target = f"≤ {budget} + {MEMORY_CONSTANT_MIB} MiB"
    yield "peak memory above idle", f"{grown:.0f} MiB", target, passed


def cpu(testbed, title):
    """3x what the gateway's own CPU can decode"""
    with testbed.gateway(INSTANT) as gateway:
        load = patient_callers(gateway.port, INSTANT, HEAVY_FLOATS)
        capacity = Score([uvloop.run(load.closed_loop(8, WARM_UP + 3))], WARM_UP + 3).rate
    with testbed.gateway(INSTANT) as gateway:
        load = callers(gateway.port, INSTANT, count=HEAVY_FLOATS)
        health = Load(gateway.port, b"GET /health/ready HTTP/1.1\r\nHost: b\r\n\r\n", 10, b"")
        before = cpu_seconds(gateway.workers())
        _together(
            load.poisson(3 * capacity, testbed.seconds, testbed.seed),
            health.poisson(20, testbed.seconds, testbed.seed),
        )
        busy = (cpu_seconds(gateway.workers()) - before) / testbed.seconds
    score = Score([load], testbed.seconds, DEADLINE)
    _show(title, {GATEWAY: score}, capacity)
    yield _goodput(score, capacity, 0.85)
    yield "median refusal", f"{score.refusal_ms:.1f} ms", "", None
    yield "the worker's use of a core", f"{busy:.0%}", "", None
    slowest = max(sample.latency for sample in health.samples)
    passed = slowest <= 1 and all(sample.outcome == "ok" for sample in health.samples)
    yield "slowest readiness check", f"{slowest * 1000:.0f} ms", "all 200 within 1 s", passed


ROWS = [unread_replies, slow_uploads, uploads, cpu]
