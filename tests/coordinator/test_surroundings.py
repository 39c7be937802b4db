"""After a passing fault around it, the gateway is whole again by itself."""

import contextlib
import re
import threading

import httpx
import pytest
import yaml

from tests.coordinator.rig import Whole
from tests.health import faults
from tests.health.faults import callers, failures, wait_for_more
from tests.loading.rig import X, bearer
from tests.support.repository import puppet
from tests.support.servers import Triton, free_port, is_running, wait_for
from tests.support.surroundings import full_tmpdir, no_more_files, own_tmpdir, wipe_tmpdir

pytestmark = pytest.mark.slow


def small_tmpdir(folder):
    return own_tmpdir(folder) or pytest.skip("this machine allows no tmpfs under `unshare`")


@contextlib.contextmanager
def rewritten(path, text, empty_for, every):
    """As `command > file` in a loop does it."""
    stop, writes = threading.Event(), []

    def rewrite():
        while not stop.is_set():
            with open(path, "w") as file:
                threading.Event().wait(empty_for)
                writes.append(file.write(text))
            stop.wait(every)

    (thread := threading.Thread(target=rewrite)).start()
    try:
        yield writes
    finally:
        stop.set()
        thread.join()


def test_a_full_or_emptied_tmpdir_changes_nothing(triton, tmp_path):
    with Whole(tmp_path, triton, **small_tmpdir(tmp_path)) as gateway:
        family = gateway.family()
        with full_tmpdir(gateway):
            gateway.remove_leaver()
            assert gateway.statuses() == gateway.statuses(model="signs") == {200}
        wipe_tmpdir(gateway)
        assert gateway.statuses() == {200} and all(map(is_running, family))
        for process in (gateway.coordinator(), gateway.workers()[0]):
            process.kill()
        gateway.wait_for_takeovers(1)
        assert gateway.statuses("leaver") == {401} and gateway.status("ready") == 200
        assert gateway.stop() == 0


def test_a_supervised_triton_still_loads_models_once_tmpdir_is_emptied(tmp_path):
    options = small_tmpdir(tmp_path) | {"health": faults.QUICK}
    with faults.supervised(tmp_path, {"m": puppet()}, **options) as gateway:
        wipe_tmpdir(gateway)
        gateway.infer("m", X, parameters={"die": True}, timeout_ms=1500)
        wait_for(lambda: faults.messages(gateway, "was loaded to cure"))
        wait_for(lambda: gateway.infer("m", X).status_code == 200)
        assert len(faults.messages(gateway, "starting Triton")) == 1


def test_what_changes_while_files_have_run_out_applies_afterwards(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway, httpx.Client(base_url=gateway.url) as kept:
        large = {"model": "puppet", "inputs": {"X": [1.0] * 100_000}}
        kept.post("/infer", json=large, headers=bearer("user")).raise_for_status()
        family = gateway.family()
        with no_more_files(*family):
            (tmp_path / "user.keys").write_text("user-key\nnew-key\n")
            first = yaml.safe_load((config := tmp_path / "gateway.yaml").read_text())
            del first["tenants"]["leaver"]
            config.write_text(yaml.safe_dump(first))

            def failing():
                return kept.get("/metrics", headers=bearer("ops")).text.count("loop_failing{")

            wait_for(lambda: failing() and "not reloading" in gateway.log())
            assert "keeps failing" in kept.get("/status", headers=bearer("ops")).text
        wait_for(lambda: gateway.statuses("new") == {200} and gateway.statuses("leaver") == {401})
        wait_for(lambda: not (failing() or gateway.metric("config_refused")))
        assert gateway.metric("loop_failures_total") >= 3 and all(map(is_running, family))
        assert "Traceback" not in gateway.log()


def test_a_worker_with_no_files_left_does_not_keep_a_returning_triton_unprobed(tmp_path):
    triton = Triton(tmp_path / "triton", {"puppet": puppet()})
    with triton, Whole(tmp_path, triton) as gateway:
        for count, worker in enumerate(gateway.workers(), 2):
            with no_more_files(worker):
                triton.stop()
                triton.start()
                wait_for(lambda n=count: len(faults.messages(gateway, "is healthy")) == n)
            wait_for(lambda: gateway.status("ready") == 200)


def test_files_that_are_rewritten_in_place_apply_once_they_have_settled(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway:
        with (
            callers(1, lambda: gateway.infer("puppet", X)) as replies,
            rewritten(tmp_path / "user.keys", "user-key\nnew-key\n", 0.3, 0.7) as writes,
        ):
            wait_for(lambda: len(writes) >= 4 and gateway.statuses("new") == {200})
            wait_for_more(replies, 5)
        assert not failures(replies)

        first = yaml.safe_load((tmp_path / "gateway.yaml").read_text())
        del first["tenants"]["leaver"]
        with rewritten(tmp_path / "gateway.yaml", yaml.safe_dump(first), 0.02, 0.08):
            wait_for(lambda: gateway.statuses("leaver") == {401})
        assert not gateway.metric("config_reloads_total", result="error")

        (tmp_path / "user.keys").write_text("")
        wait_for(lambda: gateway.statuses() == {401})


def test_replicas_that_have_left_leave_nothing_behind(triton, tmp_path):
    with Whole(tmp_path, triton) as gateway:
        processes = gateway.family()
        before = [each.num_fds() for each in processes]
        nobody = [f"127.0.0.{n}:{free_port()}" for n in range(2, 12)]
        gateway.change(triton=[triton.address, *nobody])
        wait_for(lambda: len(gateway.report()["replicas"]) == 11)
        gateway.change()
        wait_for(lambda: set(re.findall('replica="(.*?)"', gateway.scrape())) == {triton.address})
        wait_for(lambda: all(p.num_fds() <= n + 1 for p, n in zip(processes, before, strict=True)))
