"""Any one of a gateway's processes may die or freeze."""

import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from tests.coordinator.rig import Whole
from tests.health.faults import callers, failures, supervised, wait_for_more
from tests.loading.rig import CONTROL, X, bearer, held
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.grpc_calls import Port, floats
from tests.support.servers import Gateway, Triton, is_running, wait_for
from tests.support.surroundings import stopped

pytestmark = pytest.mark.slow

ON_DEMAND = {"loading": {"on_demand": True}}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = dict.fromkeys(["puppet", "spare", "slow", "late", "other"], models.puppet())
    flags = *CONTROL, "--load-model=puppet", "--load-model=spare"
    with Triton(tmp_path_factory.mktemp("triton"), sources, *flags) as server:
        yield server


@pytest.mark.parametrize("server", ["serve", "gunicorn"])
def test_callers_notice_no_takeover_and_nothing_is_forgotten(triton, tmp_path, server):
    with Whole(tmp_path, triton, server=server) as gateway:
        gateway.control("load", "spare").raise_for_status()
        gateway.control("unload", "spare").raise_for_status()
        gateway.remove_leaver()
        (tmp_path / "gateway.yaml").write_text("not: [valid")
        wait_for(lambda: gateway.metric("config_refused"))
        ready = lambda: gateway.http.get("/health/ready")  # noqa: E731
        with callers(2, lambda: gateway.infer("puppet", X)) as replies, callers(1, ready) as checks:
            for count, how in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
                wait_for_more(replies, 10)
                counted = gateway.metric("requests_total")
                wait_for_more(replies, 10)
                (first := gateway.coordinator()).send_signal(how)
                gateway.wait_for_takeovers(count)
                assert not is_running(first) and gateway.metric("requests_total") >= counted
        assert not failures(replies) and not failures(checks)
        # A report that the stopped one never answered may still be on its way to the new one.
        wait_for(lambda: gateway.metric("requests_total", code="ok") == len(replies))
        assert gateway.statuses("leaver") == {401} and "spare" not in held(triton)
        assert gateway.metric("config_reloads_total") == 2
        assert "coordinator" in str(gateway.report()["events"])
        assert gateway.log().count('"puppet\\" is healthy') == 1
        last = gateway.coordinator()
    wait_for(lambda: not is_running(last))
    assert "Traceback" not in gateway.log()


def test_with_no_successor_workers_serve_on_and_say_so(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway:
        with stopped(psutil.Process(gateway.process.pid)):
            gateway.remove_leaver()  # which needs no master
            gateway.coordinator().kill()
            wait_for(lambda: gateway.status("ready") == 503)
            assert "coordinator" in gateway.http.get("/health/ready").json()["error"]
            assert "no longer follow" in gateway.report()["summary"]
            assert gateway.statuses() == {200}
            assert_error(gateway.control("load", "spare"), 503, "unavailable", "coordinator")
            assert_error(gateway.infer("unknown", X), 503, "unavailable", "coordinator")
        wait_for(lambda: {gateway.status("ready") for _ in range(12)} == {200})


def test_an_unlisted_name_waits_for_the_next_coordinator_and_others_do_not(triton, tmp_path):
    """The repository may have gained that model, so a 404 would be a guess."""
    with Whole(tmp_path, triton, **ON_DEMAND) as gateway, ThreadPoolExecutor() as pool:
        with stopped(psutil.Process(gateway.process.pid)):  # which would replace it
            gateway.coordinator().suspend()
            models.write_model(triton.repository, "added", models.puppet())
            added, absent = (pool.submit(gateway.infer, name, X) for name in ("added", "absent"))
            assert_error(gateway.infer("absent", X, timeout_ms=300), 504, "deadline_exceeded")
            assert gateway.statuses() == {200}
        assert (added.result().status_code, absent.result().status_code) == (200, 404)
        assert "the coordinator does not answer, and is killed" in gateway.log()
        assert "memory ran out" not in gateway.log()


def test_a_model_that_comes_while_the_coordinator_is_stopped_gets_no_404(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway, ThreadPoolExecutor() as pool:
        with stopped(psutil.Process(gateway.process.pid)):  # which would replace it
            gateway.coordinator().suspend()
            models.write_model(triton.repository, "direct", models.puppet())
            triton.request("POST", "/v2/repository/models/direct/load").raise_for_status()
            direct, absent = (pool.submit(gateway.infer, name, X) for name in ("direct", "absent"))
            assert_error(gateway.infer("direct", X, timeout_ms=1500), 504, "deadline_exceeded")
        assert (direct.result().status_code, absent.result().status_code) == (200, 404)


def test_a_load_outlives_its_coordinator(triton, tmp_path):
    with Whole(tmp_path, triton, **ON_DEMAND) as gateway, ThreadPoolExecutor() as pool:
        triton.control("late").set("wait")
        waiting = pool.submit(gateway.infer, "late", X)
        wait_for(triton.control("late").pids)
        gateway.coordinator().kill()
        gateway.wait_for_takeovers(1)
        triton.control("late").clear("wait")
        assert waiting.result().status_code == 200


@pytest.mark.parametrize("server", ["serve", "gunicorn"])
def test_a_stopped_worker_keeps_neither_grpc_callers_nor_loads(triton, tmp_path, server):
    with Whole(tmp_path, triton, server=server, **ON_DEMAND) as gateway:
        gateway.address, victim = gateway.grpc_address, gateway.workers()[0]
        key = [("authorization", bearer("user")["Authorization"])]

        def served():
            with Port(gateway) as port:
                try:
                    return bool(port.infer(floats("puppet", [1]), metadata=key, timeout=1))
                except grpc.RpcError:
                    return False

        with stopped(victim):
            wait_for(lambda: not is_running(victim), 20)
            wait_for(lambda: all(served() for _ in range(12)))
            assert gateway.statuses(model="other") == {200}
        assert "is hung" not in gateway.log()


def test_a_new_workers_old_settings_never_replace_those_in_use(triton, tmp_path):
    with Whole(tmp_path, triton, server="gunicorn --preload") as gateway:
        gateway.remove_leaver()
        (tmp_path / "gateway.yaml").write_text("not: [valid")
        for count in range(1, 4):
            for process in (gateway.workers()[0], gateway.coordinator()):
                process.kill()
            gateway.wait_for_takeovers(count)
            assert gateway.statuses("leaver") == {401}


def test_preloaded_workers_that_all_start_anew_read_the_file_first(triton, tmp_path):
    with Whole(tmp_path, triton, server="gunicorn --preload") as gateway:
        gateway.remove_leaver()
        for process in (gateway.coordinator(), *gateway.workers()):
            process.kill()
        assert wait_for(lambda: gateway.statuses("leaver")) == {401}


def test_gunicorn_can_replace_its_workers_while_the_coordinator_is_stopped(triton, tmp_path):
    with Whole(tmp_path, triton, server="gunicorn") as gateway:
        workers = gateway.workers()
        with stopped(first := gateway.coordinator()):
            gateway.process.send_signal(signal.SIGHUP)
            wait_for(lambda: not any(map(is_running, [first, *workers])))
        wait_for(lambda: gateway.statuses() == {200})


def test_a_worker_that_is_stopped_through_a_takeover_is_still_replaced(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway, stopped(victim := gateway.workers()[0]):
        gateway.coordinator().kill()
        wait_for(lambda: not is_running(victim), 30)


def test_a_triton_that_is_frozen_through_a_takeover_is_still_restarted(tmp_path):
    health = {"restart_after_ms": 8000}
    with supervised(tmp_path, {"m": models.puppet()}, health=health) as gateway:
        server = next(each for each in gateway.family() if each.name() == "tritonserver")
        with stopped(server):
            wait_for(lambda: gateway.status("ready") == 503)
            gateway.coordinator().kill()
            wait_for(lambda: "restarting Triton: Triton is frozen" in gateway.log())
        wait_for(lambda: gateway.status("ready") == 200)


def test_a_takeover_leaves_alone_what_was_loaded_on_tritons_own_port(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway:
        gateway.control("load", "slow").raise_for_status()
        gateway.control("unload", "slow").raise_for_status()
        triton.request("POST", "/v2/repository/models/slow/load").raise_for_status()
        wait_for(lambda: gateway.statuses(model="slow") == {200})
        gateway.coordinator().kill()
        gateway.wait_for_takeovers(1)
        probes = gateway.metric("probe_duration_seconds_count", model="slow")
        wait_for(lambda: gateway.metric("probe_duration_seconds_count", model="slow") > probes + 1)
        assert len(gateway.events("unload", model="slow")) == 1


def test_a_worker_that_resumes_does_not_make_its_model_look_hung(triton, tmp_path):
    health = {"hung_after_ms": 3000}
    with Gateway(tmp_path, triton, health=health) as gateway, ThreadPoolExecutor() as pool:
        slow = pool.submit(gateway.infer, "puppet", X, parameters={"sleep_ms": 600}, id="paused")
        wait_for(lambda: "paused" in triton.control("puppet").lines())
        with stopped(gateway.workers()[0]):
            time.sleep(5)  # nothing can be asked of a stopped worker
        assert slow.result().status_code == 200 and gateway.status("deep") == 200
    assert "is hung" not in gateway.log()


def test_once_one_worker_says_ready_all_do(triton, tmp_path):
    gateway = Whole(tmp_path, triton, workers=4).launch()
    try:
        wait_for(lambda: gateway.status("ready") == 200, every=0)
        while gateway.metric("workers") < 4:
            assert gateway.status("ready") == 200
        assert {gateway.status("ready") for _ in range(30)} == {200}
        assert "not ready" not in gateway.log()
    finally:
        gateway.__exit__()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_learns_nothing_from_the_coordinators_socket(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway:
        own = gateway.coordinator().net_connections("unix")
        address = "\0" + next(each.laddr for each in own if "triton-gateway" in each.laddr)[1:]

        def first_bytes(uid):
            with socket.socket(socket.AF_UNIX) as connection:
                os.seteuid(uid)
                try:
                    connection.connect(address)
                finally:
                    os.seteuid(0)
                return connection.recv(8)

        assert first_bytes(0) and not first_bytes(65534)
        assert gateway.statuses() == {200}


def test_it_works_where_sockets_and_memory_need_files(triton, tmp_path):
    """As on macOS."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os\nfrom gateway.runtime import rendezvous\n"
        "rendezvous.ABSTRACT = False\ndel os.memfd_create\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    with Whole(tmp_path, triton, env=env) as gateway:
        own = gateway.coordinator().net_connections("unix")
        assert any(each.laddr.startswith("/") for each in own)
        gateway.coordinator().kill()
        gateway.wait_for_takeovers(1)
        assert gateway.statuses() == {200}
