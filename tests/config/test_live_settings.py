"""Nothing keeps a copy of a setting, so one assignment changes a running worker."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health.faults import wait_for_state
from tests.support import repository as models
from tests.support.client import assert_error, open_request
from tests.support.instrumented import Instrumented
from tests.support.servers import Triton, free_port, wait_for
from tests.support.signs import noise, split

pytestmark = pytest.mark.slow

X = {"X": [1]}
SLOW = {"sleep_ms": 300}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {"puppet": models.puppet(), "signs": models.SIGNS}
    with Triton(tmp_path_factory.mktemp("triton"), sources) as server:
        yield server


@pytest.fixture(scope="module")
def running(triton, tmp_path_factory):
    with Instrumented(tmp_path_factory.mktemp("gateway"), triton) as server:
        yield server


@pytest.fixture
def gateway(running, triton):
    yield running
    triton.control("puppet").clear("hang")
    running.replace_settings()
    wait_for_state(running, "puppet", "healthy")
    wait_for(lambda: running.status("ready") == 200 and not running.metric("inflight_requests"))


def test_timeouts_and_body_limits(gateway):
    gateway.replace_settings(timeout_ms=100, limits={"max_body_bytes": 200})
    assert_error(gateway.infer("puppet", X, parameters=SLOW), 504, "deadline_exceeded", "100 ms")
    assert_error(gateway.infer("puppet", {"X": [1] * 200}), 413, "too_large", "200 bytes")


def test_a_request_keeps_the_settings_that_it_arrived_under(gateway):
    body = json.dumps({"model": "puppet", "inputs": X, "parameters": SLOW}).encode()
    with open_request(gateway.port, body[:5], length=len(body)) as early:
        wait_for(lambda: gateway.metric("queued_bytes"))
        gateway.replace_settings(models={"puppet": {"timeout_ms": 100}})
        early.sendall(body[5:])
        assert early.recv(12) == b"HTTP/1.1 200"
    assert_error(gateway.infer("puppet", X, parameters=SLOW), 504, "deadline_exceeded")


def test_keys_cors_and_request_logs(triton, tmp_path):
    with Instrumented(tmp_path, triton) as gateway:
        check_keys_cors_and_request_logs(gateway)


def check_keys_cors_and_request_logs(gateway):
    (keys := gateway.folder / "keys").write_text("secret")
    gateway.replace_settings(
        {"Authorization": "Bearer secret"},
        auth={"api_keys_file": str(keys)},
        cors={"origins": ["https://app.test"]},
        log={"every_request": True},
    )
    assert_error(gateway.http.get("/models"), 401, "unauthorized")
    for _ in range(30):
        reply = gateway.infer("puppet", X, {"Origin": "https://app.test"})
    assert_error(reply, 401, "unauthorized")
    assert reply.headers["access-control-allow-origin"] == "https://app.test"
    assert sum(line.get("code") == "unauthorized" for line in gateway.log_lines()) == 30


def test_the_limits_of_a_queue(gateway, triton):
    puppet = {"max_inflight": 1, "probe": "off", "hung_after_ms": 600_000}

    def change(limits, **more):
        gateway.replace_settings(models={"puppet": puppet | more}, limits=limits)

    def holds(inflight, queued):
        found = [gateway.metric(f"{kind}_requests") for kind in ("inflight", "queued")]
        return found == [inflight, queued]

    change({})
    wait_for(lambda: "its probe is off" in gateway.http.get("/health/deep?model=puppet").text)
    triton.control("puppet").set("hang")
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(gateway.infer, "puppet", X) for _ in range(2)]
        wait_for(lambda: holds(1, 1))
        change({"max_queued_requests": 1})
        assert_error(gateway.infer("puppet", X), 429, "overloaded", "max_queued_requests")
        change({"max_queued_bytes": 10})
        assert_error(gateway.infer("puppet", X), 429, "overloaded", "max_queued_bytes")
        change({}, max_queue_ms=50)
        assert_error(gateway.infer("puppet", X), 429, "overloaded", "max_queue_ms")
        change({}, max_inflight=2)
        wait_for(lambda: holds(2, 0))
        triton.control("puppet").clear("hang")
        assert [future.result().status_code for future in waiting] == [200, 200]


def test_shared_memory(gateway):
    def uses_it(**shm):
        gateway.replace_settings(shm=shm)
        before = gateway.metric("shm_requests_total", model="signs")
        split(gateway, noise(0))
        return gateway.metric("shm_requests_total", model="signs") > before

    assert not uses_it(max_bytes=1000)
    assert not uses_it(min_bytes="64MiB")
    assert not uses_it(mode="off")
    wait_for(uses_it)


def test_probes_thresholds_and_required_models(gateway, triton):
    quick = {"probe_interval_ms": 200}
    wrong = {"probe": {"inputs": X, "outputs": {"Y": [2]}}}
    gateway.replace_settings(models={"puppet": wrong}, health=quick)
    wait_for_state(gateway, "puppet", "failed")
    gateway.replace_settings(health=quick | {"required_models": ["missing"]})
    wait_for_state(gateway, "puppet", "healthy")
    assert "missing" in gateway.http.get("/health/ready").json()["error"]
    gateway.replace_settings(health=quick | {"hung_after_ms": 700})
    triton.control("puppet").set("hang")
    wait_for_state(gateway, "puppet", "hung")
    assert "for 0.7 s" in gateway.infer("puppet", X).text


def test_the_list_of_tritons(gateway):
    gateway.replace_settings(triton=[f"127.0.0.1:{free_port()}"])
    wait_for(lambda: gateway.status("ready") == 503)
    assert_error(gateway.infer("puppet", X), 503, "unavailable", "no Triton is reachable")
