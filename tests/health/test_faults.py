"""Hangs and dead processes turn the gateway unready; load does not."""

import os
import signal

import httpx
import pytest

from tests.health import faults
from tests.health.faults import X, callers, logged_states, wait_for_more, wait_for_state
from tests.support import repository as models
from tests.support.client import assert_error, binary_request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {
        "plain": models.puppet(),
        "pair": models.puppet(instances=2),
        "engine": faults.ENGINE,
        **faults.PHOTO_MODELS,
    }
    server = Triton(tmp_path_factory.mktemp("triton"), sources)
    server.control("decode").set("no_squares")
    with server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    """Tests that break a model for good leave its readiness alone."""
    health = {**faults.QUICK, "required_models": ["plain", "engine"]}
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, workers=2, health=health) as server:
        wait_for(lambda: server.metric("workers") == 2)
        yield server


def fresh_answers(gateway, check):
    """New connections, which the kernel spreads over the workers."""
    url = f"{gateway.url}/health/{check}"
    return {gateway.http.get(url, headers={"Connection": "close"}).status_code for _ in range(12)}


def test_a_hang_without_traffic_is_told_by_every_worker_and_logged_once(gateway, triton):
    before = len(logged_states(gateway, "plain"))
    triton.control("plain").set("hang")
    wait_for(lambda: fresh_answers(gateway, "ready") == {503})
    assert triton.request("GET", "/v2/models/plain/ready").status_code == 200
    assert fresh_answers(gateway, "live") == {200}
    assert_error(gateway.infer("plain", X), 503, "unavailable", 'model "plain" is hung')
    assert gateway.infer("pair", X).status_code == 200
    assert gateway.status("deep") == 503
    wait_for(lambda: fresh_answers(gateway, "triton") == {503})

    triton.control("plain").clear("hang")
    wait_for(lambda: fresh_answers(gateway, "ready") == fresh_answers(gateway, "triton") == {200})
    assert logged_states(gateway, "plain")[before:] == ["hung", "healthy"]


@pytest.mark.parametrize(("model", "inputs"), [("plain", X), ("engine", {})])
def test_a_hang_is_found_under_traffic_that_gives_up_early(gateway, triton, model, inputs):
    with callers(3, lambda: gateway.infer(model, inputs, timeout_ms=500), pause=0.05) as responses:
        wait_for_more(responses, 10)
        triton.control(model).set("hang")
        wait_for_state(gateway, model, "hung")
        assert gateway.status("ready") == 503
        triton.control(model).clear("hang")
        wait_for(lambda: responses[-1].status_code == 200)
    wait_for(lambda: fresh_answers(gateway, "ready") == {200})


def test_a_new_coordinator_carries_on_where_the_last_was_killed(gateway, triton):
    before = len(logged_states(gateway, "plain"))
    triton.control("plain").set("hang")
    wait_for(lambda: fresh_answers(gateway, "ready") == {503})
    gateway.coordinator().kill()
    wait_for(lambda: faults.messages(gateway, "taken over") and gateway.metric("workers") == 2)
    assert wait_for(lambda: fresh_answers(gateway, "ready")) == {503}

    triton.control("plain").clear("hang")
    wait_for(lambda: fresh_answers(gateway, "ready") == {200})
    assert logged_states(gateway, "plain")[before:] == ["hung", "healthy"]


def test_a_stuck_workers_new_connections_are_served_by_another(gateway):
    stuck = gateway.workers()[0]
    stuck.suspend()
    try:
        for n in range(20):  # the kernel deals half of them to its socket
            body = {"model": "plain", "inputs": {"X": [n]}}
            reply = httpx.post(f"{gateway.url}/infer", json=body, timeout=30, verify=False)
            assert reply.json()["outputs"]["Y"] == [n]
    finally:
        stuck.resume()


def test_a_queue_longer_than_the_threshold_is_no_hang(gateway, triton):
    before = logged_states(gateway, "plain")
    slow = {"sleep_ms": 100}
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}

    def straight():
        url = f"{triton.url}/v2/models/plain/infer"
        return gateway.http.post(url, json={**body, "parameters": slow})

    with callers(35, straight) as others:
        wait_for_more(others, 5)
        response = gateway.infer("plain", X, parameters=slow)
    assert response.status_code == 200
    assert max(other.elapsed.total_seconds() for other in others) > 2.5
    assert logged_states(gateway, "plain") == before


def test_one_dead_process_of_two_fails_the_model_and_it_stays_so(gateway, triton):
    control = triton.control("pair")
    os.kill(control.pids()[0], signal.SIGKILL)
    wait_for_state(gateway, "pair", "failed")
    answered = len(control.lines())
    wait_for(lambda: len(control.lines()) >= answered + 3)  # by the process that is left
    assert logged_states(gateway, "pair")[-1] == "failed"
    assert logged_states(gateway, "pair").count("failed") == 1
    assert_error(gateway.infer("pair", X), 503, "unavailable", "processes has died")
    assert gateway.status("ready") == 200


def test_an_unverified_ensemble_that_other_clients_deadlock_is_hung(gateway, triton):
    wait_for_state(gateway, "photo", "unverified")
    triton.control("decode").set("fragile")
    image = faults.jpeg()
    element = len(image).to_bytes(4, "little") + image
    request = binary_request({"IMAGE": ("BYTES", (1, 1), element)})

    def straight():
        try:
            url = f"{triton.url}/v2/models/photo/infer"
            return gateway.http.post(url, timeout=2, **request).text
        except httpx.TimeoutException:
            return ""

    with callers(12, straight) as answers:
        wait_for_state(gateway, "photo", "hung")
    assert any("Request timeout expired" in answer for answer in answers)
