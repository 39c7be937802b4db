"""A sick model is reloaded first, where the gateway may load models."""

import os
import shutil
import signal

import pytest

from tests.health.faults import callers, failures, messages, wait_for_state
from tests.loading.rig import ALL_VERSIONS, CONTROL, Site, X, pipeline, replicas
from tests.support import repository as models
from tests.support.repository import Control, write_repository
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

QUICK = {"probe_interval_ms": 200, "hung_after_ms": 1500, "restart_after_ms": 300}
FOR_EVER = {"sleep_ms": 10**7}
SOURCES = {"sick": models.puppet("max_batch_size: 4 dynamic_batching {}"), "well": models.puppet()}


def process_of(site, name):
    reply = site.infer(name, X, timeout_ms=1000)
    return reply.json()["outputs"]["PID"][0] if reply.is_success else None


def is_well(site, name):
    return site.http.get(f"/health/deep?model={name}").is_success and site.infer(name, X).is_success


def test_a_supervised_triton_restarts_only_if_a_reload_does_not_cure(tmp_path):
    repository = write_repository(tmp_path, {**SOURCES, "step": SOURCES["well"]})
    models.write_model(repository, "whole", pipeline("step"))
    arguments = ("serve", "--model-repository", repository, "--", *CONTROL[1:])
    with Site(tmp_path, arguments=arguments, health=QUICK) as site:
        wait_for(lambda: site.metric("model_health", state="healthy") == 4)
        well = process_of(site, "well")
        with callers(1, lambda: site.infer("well", X), pause=0.05) as results:
            os.kill(Control(repository, "step").pids()[0], signal.SIGKILL)
            for _ in range(4):  # they hang it for good, and take its permits
                site.infer("sick", {"X": [[1]] * 4}, parameters=FOR_EVER, timeout_ms=200)
            wait_for(lambda: site.events("load", model="sick", why="heal", result="ok"))
            wait_for(lambda: len(site.events("load", why="heal", result="ok")) == 2)
            wait_for(lambda: is_well(site, "sick") and is_well(site, "whole"))
        assert not failures(results) and process_of(site, "well") == well
        assert not messages(site, "restarting Triton")

        wait_for_state(site, "sick", "healthy")
        Control(repository, "sick").set("poisoned")
        wait_for(lambda: messages(site, "a reload did not cure it"))
        assert len(site.events("load", model="sick", why="heal")) == 2
        Control(repository, "sick").clear("poisoned")
        wait_for(lambda: process_of(site, "well") not in (None, well))


def test_a_version_that_cannot_load_does_not_keep_a_restarted_triton_down(tmp_path):
    source = models.puppet(ALL_VERSIONS)
    repository = write_repository(tmp_path, {"sick": source, "well": source})
    arguments = ("serve", "--model-repository", repository, "--", *CONTROL[1:])
    with Site(tmp_path, arguments=arguments) as site:
        well = process_of(site, "well")
        models.write_model(repository, "sick", source, 2)
        (repository / "sick/2/model.py").write_text("import a_missing_package")
        next(each for each in site.family() if each.name() == "tritonserver").kill()
        wait_for(lambda: process_of(site, "well") not in (None, well))
        wait_for(lambda: site.events("load", model="sick", result="error"))
        wait_for(lambda: site.status("ready") == 200)
        shutil.rmtree(repository / "sick/2")
        wait_for(lambda: process_of(site, "sick"))


def test_another_triton_is_healed_only_with_loading_on_demand(tmp_path):
    sources = {"sick": SOURCES["well"]}
    with (
        replicas(tmp_path, sources, "--load-model=*") as tritons,
        Site(tmp_path / "gateway", *tritons, health=QUICK) as site,
    ):
        wait_for_state(site, "sick", "healthy", 2)
        os.kill(tritons[0].control("sick").pids()[0], signal.SIGKILL)
        wait_for(lambda: site.status("triton") == 503, every=0.1)
        assert not site.events("unload")
        site.change(loading={"on_demand": True})
        wait_for(lambda: site.events("load", why="heal"))
        wait_for_state(site, "sick", "healthy", 2)
        assert site.status("triton") == 200
        assert [len(each.control("sick").pids()) for each in tritons] == [2, 1]
