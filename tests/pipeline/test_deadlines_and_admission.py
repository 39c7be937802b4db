import asyncio
import contextlib
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest

from tests.support import repository as models
from tests.support.client import assert_error, open_request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

X = {"X": [1]}
BATCHES = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 5000 }"
DEADLOCK = models.ModelSource("deadlock", models.both("X", "FP32", [1]) + BATCHES)
MODELS = {
    "plain": models.puppet(),
    "other": models.puppet(),
    "single": models.puppet(),
    "short": models.puppet(
        "max_batch_size: 1 dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    ),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    quiet = {"probe": "off", "hung_after_ms": 600_000}
    settings = {"plain": quiet, "short": quiet, "other": {"timeout_ms": 300, "max_queue_ms": 200}}
    settings["single"] = {**quiet, "max_inflight": 1}
    limits = {"max_queued_requests": 50, "max_queued_bytes": 8 * 10**6}
    with Gateway(tmp_path_factory.mktemp("gw"), triton, models=settings, limits=limits) as server:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(64) as threads:
        yield threads


@pytest.fixture
def single(triton, gateway, pool):
    """`single` hangs with its one permit taken.

    The limit of `plain` may grow at any moment, which drains its queue, and Triton may reorder
    requests that are sent together.
    """
    control = triton.control("single")
    control.set("hang")
    pool.submit(gateway.infer, "single", X)
    wait_for(lambda: load(gateway, "single") == 1)
    yield control
    control.clear("hang")
    wait_for(lambda: load(gateway, "single") == 0)


def load(gateway, model):
    return sum(gateway.metric(f"{kind}_requests", model=model) for kind in ("inflight", "queued"))


def wait_for_queued(gateway, count):
    wait_for(lambda: gateway.metric("queued_requests", model="single") == count)


def test_the_shortest_stated_deadline_wins_and_beats_the_models(gateway):
    slow = {"parameters": {"sleep_ms": 700}}
    assert gateway.infer("other", X, timeout_ms=30_000, **slow).status_code == 200
    reply = gateway.infer("other", X, **slow)
    assert_error(reply, 504, "deadline_exceeded", "300 ms", "triton", "X-Timeout-Ms")
    reply = gateway.infer("plain", X, {"X-Timeout-Ms": "9000"}, timeout_ms=100, **slow)
    assert_error(reply, 504, "deadline_exceeded", "of 100 ms")
    reply = gateway.infer("plain", X, {"X-Timeout-Ms": "100"}, timeout_ms=9000, **slow)
    assert_error(reply, 504, "deadline_exceeded", "of 100 ms")
    wait_for(lambda: gateway.metric("inflight_requests") == 0)


def test_the_deadline_covers_the_upload(gateway):
    headers = "".join(f"X-Timeout-Ms: {ms}\r\n" for ms in (90_000, 50, 90_000))  # as proxies add
    with open_request(gateway.port, b"{", length=9, headers=headers) as connection:
        assert connection.recv(12) == b"HTTP/1.1 504"


def test_work_that_expired_or_was_abandoned_never_reaches_triton(gateway, single):
    waiting = load(gateway, "single")
    reply = gateway.infer("single", X, id="expired", timeout_ms=200)
    assert_error(reply, 504, "deadline_exceeded")
    assert re.search(r"queue \d\d+ ms", reply.text) and "triton" not in reply.text
    with open_request(gateway.port, {"model": "single", "inputs": X, "id": "abandoned"}):
        wait_for(lambda: load(gateway, "single") > waiting)
    wait_for(lambda: gateway.metric("requests_total", model="single", code="cancelled"))
    single.clear("hang")
    assert gateway.infer("single", X, id="wanted").status_code == 200
    assert {"expired", "abandoned", "wanted"} & set(single.lines()) == {"wanted"}


def test_priority_orders_the_queue_and_other_models_go_on(gateway, single):
    arrivals = {
        "low": "X-Priority: low\r\n",
        "unmarked": "",
        "normal": "X-Priority: normal\r\n",
        "high": "X-Priority:  High \r\n",
    }
    with contextlib.ExitStack() as stack:
        callers = []
        for name, header in arrivals.items():
            body = {"model": "single", "inputs": X, "id": name}
            callers.append(stack.enter_context(open_request(gateway.port, body, headers=header)))
            wait_for_queued(gateway, len(callers))
        assert gateway.infer("other", X, timeout_ms=30_000).status_code == 200
        single.clear("hang")
        assert [caller.recv(12) for caller in callers] == [b"HTTP/1.1 200"] * 4
    ran = [name for name in single.lines() if name in arrivals]
    assert ran == ["high", "unmarked", "normal", "low"]


def test_the_queue_is_bounded_by_count_and_by_bytes(gateway, single):
    path = "/infer?model=single&timeout_ms=3600000"  # so that none is shed for its deadline
    small = json.dumps({"inputs": X}).encode()
    large = small.ljust(5 * 10**6)
    with open_request(gateway.port, large, path):
        wait_for_queued(gateway, 1)
        assert gateway.metric("queued_bytes") >= len(large)
        # Refused although none of its body has been sent.
        with open_request(gateway.port, b"", path, length=len(large)) as second:
            assert second.recv(12) == b"HTTP/1.1 429"
        assert gateway.metric("shed_total", reason="bytes") == 1
    wait_for_queued(gateway, 0)  # or it would count toward the 50, and then free a place
    with contextlib.ExitStack() as stack:
        for _ in range(60):
            stack.enter_context(open_request(gateway.port, small, path))
        wait_for(lambda: gateway.metric("shed_total", model="single", reason="queue_full") == 10)
        assert gateway.metric("queued_requests", model="single") == 50
        reply = gateway.infer("single", {"X": ["never decoded"]})
        assert_error(reply, 429, "overloaded", "limits.max_queued_requests")
        assert int(reply.headers["retry-after"]) >= 1
        assert gateway.status("live") == 200


def test_what_cannot_meet_its_deadline_is_refused_on_arrival(gateway, pool):
    slow = {"parameters": {"sleep_ms": 100}}
    patient = [pool.submit(gateway.infer, "plain", X, **slow) for _ in range(45)]
    wait_for(lambda: sum(future.done() for future in patient) >= 8)
    reply = gateway.infer("plain", X, {"X-Timeout-Ms": "150"})
    assert_error(reply, 429, "overloaded", "would take about")
    assert {future.result().status_code for future in patient} == {200}


def test_max_queue_ms_and_tritons_full_queue_are_429(triton, gateway, pool):
    for name, reason in (("other", "queue_time"), ("short", "triton_queue")):
        control = triton.control(name)
        control.set("hang")
        body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
        for _ in range(4 * (name == "short")):
            pool.submit(triton.request, "POST", "/v2/models/short/infer", json=body)

        def shed(name=name, reason=reason):
            pool.submit(gateway.infer, name, X, timeout_ms=30_000)
            return gateway.metric("shed_total", model=name, reason=reason)

        wait_for(shed)
        control.clear("hang")
        assert gateway.metric("requests_total", model=name, code="overloaded")


async def flood(url, bodies, timeout):
    async def one(session, body):
        try:
            async with session.post(url, json=body, headers={"X-Timeout-Ms": "25000"}) as reply:
                return reply.status
        except TimeoutError:
            return "no answer"

    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(timeout)
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
        return Counter(await asyncio.gather(*(one(session, body) for body in bodies)))


def test_max_inflight_saves_a_model_that_deadlocks_on_a_full_batch(tmp_path):
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    path = "/v2/models/deadlock/infer"
    with Triton(tmp_path / "triton", {"deadlock": DEADLOCK}) as triton:
        control = triton.control("deadlock")
        capped = {"deadlock": {"max_inflight": 6}}
        with Gateway(tmp_path / "gateway", triton, workers=4, models=capped) as gateway:
            wait_for(lambda: gateway.metric("workers") == 4)
            assert asyncio.run(flood(gateway.url + path, [body] * 1000, 60))[200] >= 950
            assert gateway.http.post(path, json=body).status_code == 200
        assert 2 <= max(map(int, control.lines("batches"))) <= 6

        assert asyncio.run(flood(triton.url + path, [body] * 200, 2))["no answer"] >= 150
        wait_for(lambda: "8" in control.lines("batches"))
        assert triton.request("GET", "/v2/health/ready").status_code == 200
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(triton.url + path, json=body, timeout=0.5)
