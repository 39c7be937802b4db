import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import repository as models
from tests.support.client import assert_error, events, open_request
from tests.support.servers import Gateway, Triton, is_running, wait_for

pytestmark = pytest.mark.slow

X = {"X": [1]}
QUIET = {"puppet": {"probe": "off", "max_inflight": 1}}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {"puppet": models.puppet(), "counter": models.counter()}
    with Triton(tmp_path_factory.mktemp("triton"), sources) as server:
        yield server


@pytest.fixture
def hanging(triton):
    control = triton.control("puppet")
    control.set("hang")
    yield control
    control.clear("hang")


def refuses_connections(gateway):
    with socket.socket() as knock:
        return knock.connect_ex(("127.0.0.1", gateway.port)) != 0


def test_unready_at_once_then_served_then_closed_then_finished(triton, hanging, tmp_path):
    settings = {"shutdown": {"delay_ms": 3000}, "models": QUIET}
    with Gateway(tmp_path, triton, **settings) as gateway, ThreadPoolExecutor() as pool:
        accepted = [pool.submit(gateway.infer, "puppet", X) for _ in range(3)]
        wait_for(lambda: gateway.metric("queued_requests") == 2)
        gateway.process.terminate()
        wait_for(lambda: gateway.status("ready") == 503)
        assert gateway.infer("counter").status_code == gateway.status("live") == 200
        wait_for(lambda: refuses_connections(gateway))
        hanging.clear("hang")
        assert [future.result().status_code for future in accepted] == [200] * 3
        assert gateway.process.wait(60) == 0


def test_what_is_left_after_the_timeout_gets_a_proper_error(triton, hanging, tmp_path):
    settings = {"shutdown": {"timeout_ms": 200}, "models": QUIET}
    with Gateway(tmp_path, triton, **settings) as gateway, ThreadPoolExecutor() as pool:
        sent = pool.submit(gateway.infer, "puppet", X)
        wait_for(lambda: gateway.metric("inflight_requests", model="puppet") == 1)
        queued = pool.submit(gateway.infer, "puppet", X)
        endless = {"count": 10**6, "pause_ms": 20}
        sse = {"Accept": "text/event-stream"}
        stream = pool.submit(gateway.infer, "counter", headers=sse, parameters=endless, id="e")
        wait_for(lambda: gateway.metric("queued_requests") == 1)
        wait_for(lambda: gateway.metric("inflight_requests", model="counter"))
        assert gateway.stop() == 0
        assert_error(sent.result(), 502, "replica_lost", "shutdown.timeout_ms")
        assert_error(queued.result(), 503, "unavailable", "shutdown.timeout_ms")
        assert (
            stream.result().is_error or list(events(stream.result().iter_lines()))[-1][0] == "error"
        )
    assert "Traceback" not in gateway.log()


def test_callers_of_a_worker_that_never_starts_are_served_by_another(triton, tmp_path):
    gateway = Gateway(tmp_path, triton, workers=2).launch()
    with contextlib.ExitStack() as stack:
        stack.push(gateway)
        stuck, _ = wait_for(lambda: len(both := gateway.workers()) == 2 and both, every=0.01)
        stuck.suspend()
        stack.callback(stuck.resume)
        for _ in range(20):  # the kernel deals half of them to its socket
            caller = stack.enter_context(open_request(gateway.port, {"model": "counter"}))
            assert caller.recv(12) == b"HTTP/1.1 200"


def test_workers_do_not_outlive_a_killed_master_and_an_open_door_is_named(triton, tmp_path):
    with Gateway(tmp_path, triton, host="0.0.0.0") as gateway:
        workers = gateway.workers()
        gateway.stop(signal.SIGKILL)
        wait_for(lambda: not any(map(is_running, workers)))
    assert "with no keys" in gateway.log()
