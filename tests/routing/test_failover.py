"""Callers do not notice the loss of one replica of two."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health import faults
from tests.health.faults import X, callers, failures, wait_for_more, wait_for_state
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.servers import Gateway, Triton, free_port, wait_for


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """On one port of two addresses, as pods are."""
    port, sources = free_port(), {"m": models.puppet(), "once": models.puppet()}
    first, second = (
        Triton(tmp_path_factory.mktemp("triton"), sources, host=host, grpc_port=port)
        for host in ("127.0.0.1", "127.0.0.2")
    )
    with first, second:
        yield first, second


@pytest.fixture
def tritons(pair):
    for triton in pair:
        if triton.process.poll() is not None:
            triton.start()
    return pair


@pytest.fixture(scope="module")
def shared_gateway(pair, tmp_path_factory):
    settings = {
        "health": faults.QUICK,
        "models": {"once": {"retry": False, "probe": {"inputs": X}}},
    }
    with Gateway(tmp_path_factory.mktemp("gateway"), *pair, **settings) as server:
        yield server


@pytest.fixture
def gateway(shared_gateway, tritons):
    for model in ("m", "once"):
        wait_for_state(shared_gateway, model, "healthy", replicas=2)
    # A replica gets callers only once its first round of probes has ended.
    wait_for(lambda: shared_gateway.status("deep") == 200)
    return shared_gateway


def load(gateway):
    return callers(6, lambda: gateway.infer("m", X, parameters={"sleep_ms": 20}))


def wait_until_serving(triton):
    def served():
        return sum(request != "probe" for request in triton.control("m").lines())

    before = served()
    wait_for(lambda: served() >= before + 5)


def test_a_hung_replica_loses_its_share_and_the_gateway_stays_ready(gateway, tritons):
    capacity = gateway.metric("concurrency_limit", model="m")
    tritons[0].control("m").set("hang")
    try:
        wait_for_state(gateway, "m", "hung")
        wait_for(lambda: 0 < gateway.metric("concurrency_limit", model="m") < capacity)
        assert not failures([gateway.infer("m", X, timeout_ms=5000) for _ in range(10)])
        assert gateway.status("ready") == 200
    finally:
        tritons[0].control("m").clear("hang")


@pytest.mark.slow
def test_a_frozen_replica_is_left_and_taken_back(gateway, tritons):
    server = tritons[0].server()
    with load(gateway) as responses:
        wait_until_serving(tritons[0])
        server.suspend()
        try:
            wait_for(lambda: gateway.metric("replica_up") == 1, every=0.2)
            wait_for_more(responses, 20)
            assert gateway.status("ready") == 200
        finally:
            server.resume()
        wait_for(lambda: gateway.metric("replica_up") == 2, every=0.2)
        wait_until_serving(tritons[0])
    assert not failures(responses)


@pytest.mark.slow
def test_a_name_is_resolved_again_as_its_addresses_come_and_go(tritons, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 localhost\n")
    mount = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    if (trial := subprocess.run([*mount, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"a private /etc/hosts needs a mount namespace: {trial.stderr}")
    name = "pods.test"

    def publish(*pods):
        lines = "".join(f"{pod.address.partition(':')[0]} {name}\n" for pod in pods)
        with open(hosts, "r+") as file:  # never empty, which would send the look-up elsewhere
            file.write(f"{lines:200}\n")
        for triton in tritons:
            wanted = triton in pods
            wait_for(
                lambda t=triton, w=wanted: gateway.metric("replica_up", replica=t.address) == w
            )

    hosts.write_text(f"127.0.0.1 {name}\n")
    gateway = Gateway(tmp_path, f"{name}:{tritons[0].grpc_port}", prefix=mount)
    with gateway, load(gateway) as responses:
        publish(*tritons)
        wait_until_serving(tritons[1])
        publish(tritons[1])
        wait_for_more(responses, 20)
        assert len(faults.messages(gateway, "has left")) == 1
    assert not failures(responses)
    assert not faults.messages(gateway, "not reachable")


def test_a_replica_that_is_told_to_stop_under_load_fails_nobody(gateway, tritons):
    with load(gateway) as responses:
        wait_until_serving(tritons[0])
        tritons[0].server().send_signal(signal.SIGTERM)
        wait_for(lambda: gateway.metric("replica_up") == 1, every=0.2)
        wait_for_more(responses, 20)
    tritons[0].stop()
    assert not failures(responses)


def test_a_killed_replicas_requests_are_retried_unless_the_model_forbids_it(gateway, tritons):
    retries = gateway.metric("retries_total", model="m")
    for triton in tritons:
        triton.control("once").set("hang")
    with ThreadPoolExecutor() as pool, load(gateway) as responses:
        unrepeatable = [pool.submit(gateway.infer, "once", X, id=f"once-{i}") for i in range(2)]
        wait_for(lambda: gateway.metric("inflight_requests", model="once") >= 2)
        wait_until_serving(tritons[0])
        tritons[0].server().suspend()  # so that the requests which it gets are still there
        wait_for_more(responses, 6)
        tritons[0].server().kill()
        tritons[1].control("once").clear("hang")
        wait_for(lambda: gateway.metric("replica_up") == 1, every=0.2)
        wait_for_more(responses, 20)
    tritons[0].control("once").clear("hang")
    tritons[0].stop()
    assert not failures(responses)
    assert gateway.metric("retries_total", model="m") > retries
    lost = max((future.result() for future in unrepeatable), key=lambda r: r.status_code)
    assert_error(lost, 502, "replica_lost", "may have run")
    assert gateway.metric("retries_total", model="once") == 0
