"""The mechanisms that the simulator assumes, on the real Triton."""

import contextlib
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health.faults import callers, wait_for_more
from tests.support import repository as models
from tests.support.client import assert_error, open_request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

X, PACED = {"X": [1]}, {"parameters": {"sleep_ms": 20}}
ENSEMBLE = models.tensor("input", "X", "FP32", [-1]) + models.tensor("output", "Y", "FP32", [-1])
ENSEMBLE += """ensemble_scheduling { step { model_name: "step" model_version: -1
    input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }"""
MODELS = {
    **{name: models.puppet() for name in ("shared", "step", "single", "own")},
    "ensemble": models.ModelSource(None, ENSEMBLE),
    "batching": models.puppet("max_batch_size: 4 dynamic_batching {}"),
    "engine": models.counter(),
    "blocking": models.ModelSource("blocking", models.counter().config),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    settings = {"single": {"probe": "off", "hung_after_ms": 600_000, "max_inflight": 1}}
    settings["batching"] = {"split": True}
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, models=settings) as server:
        yield server


@pytest.mark.parametrize(("ours", "theirs"), [("shared", "shared"), ("ensemble", "step")])
def test_the_limit_rises_beside_direct_clients_and_falls_when_they_leave(
    triton, gateway, ours, theirs
):
    tensor = {"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}
    url = f"{triton.url}/v2/models/{theirs}/infer"
    # The direct callers borrow the gateway's client only for its pool of connections.
    direct = callers(24, lambda: gateway.http.post(url, json={"inputs": [tensor], **PACED}))
    with callers(24, lambda: gateway.infer(ours, X, **PACED)):
        with direct:
            wait_for(lambda: gateway.metric("inflight_requests", model=ours) >= 14)
        wait_for(lambda: gateway.metric("concurrency_limit", model=ours) <= 4)


def test_workers_do_not_take_each_other_for_other_clients(triton, tmp_path):
    limits = []
    with Gateway(tmp_path, triton, workers=4) as gateway:
        wait_for(lambda: gateway.metric("workers") == 4)
        with callers(48, lambda: gateway.infer("own", X, **PACED)) as responses:
            wait_for_more(responses, 100)
            for _ in range(10):
                wait_for_more(responses, 20)
                limits.append(gateway.metric("concurrency_limit", model="own"))
    assert statistics.median(limits) < 8, limits  # four gateways would each keep two or more


def test_the_earliest_deadline_goes_first(triton, gateway):
    control, timeouts = triton.control("single"), {"last": 55, "first": 35, "second": 45}
    control.set("hang")
    with contextlib.ExitStack() as stack:
        connections = []
        for name, seconds in {"running": 60, **timeouts}.items():
            body = {"model": "single", "inputs": X, "id": name, "timeout_ms": seconds * 1000}
            connections.append(stack.enter_context(open_request(gateway.port, body)))
            wait_for(lambda: "running" in control.lines())
            queued = len(connections) - 1
            wait_for(lambda n=queued: gateway.metric("queued_requests", model="single") == n)
        control.clear("hang")
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}
    assert [name for name in control.lines() if name in timeouts] == ["first", "second", "last"]


def test_a_batch_that_cannot_end_in_time_is_told_what_would_fit(triton, gateway):
    reply = gateway.infer("batching", {"X": [[1]] * 40_000}, id="large", timeout_ms=20_000, **PACED)
    assert_error(reply, 429, "overloaded", "40000 items", "X-Timeout-Ms")
    assert 0 < int(re.search(r"about (\d+) items would fit", reply.text)[1]) <= 4000
    assert triton.control("batching").lines().count("large") < 100  # 1,000 fit before the deadline


def test_streams_that_cannot_start_in_time_are_refused_and_never_run(triton, gateway):
    def stream(_):
        return gateway.infer("blocking", timeout_ms=4000, id="caller")

    with ThreadPoolExecutor(60) as pool:
        replies = list(pool.map(stream, range(60)))  # 16 can start in time
    refused = [reply for reply in replies if reply.status_code == 429]
    assert len(refused) >= 35
    assert any(re.search(r"about \d+ requests can start", reply.text) for reply in refused)
    assert triton.control("blocking").lines().count("caller") <= 60 - len(refused)


def test_an_engine_gets_many_streams_at_once(gateway):
    body = {"model": "engine", "inputs": {}, "parameters": {"count": 2, "stall_at": 1}}
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(open_request(gateway.port, body))
        wait_for(lambda: gateway.metric("inflight_requests", model="engine") == 40)
