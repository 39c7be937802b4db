"""Triton is restarted only when that may help, and ensembles need no setting to be verified."""

import shutil
from pathlib import Path

import pytest

import gateway.demo
from tests.health import faults, lifelike
from tests.health.faults import X, is_in, wait_for_state
from tests.health.lifelike import checked, deep_entry
from tests.support.repository import Control, write_repository
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

# A model with this is probed every 200 ms, so these take longer than a restart takes to be due.
EXACT = {"probe": {"inputs": {"X": [1]}, "outputs": {"Y": [1]}}}
PROBES_PAST_A_RESTART = 8
CONTROL = {"none": ["--model-control-mode=none"], "by default": []}


def supervised(folder, control="none", **sources):
    """With one more model, `exact`, whose probe checks its output."""
    repository = write_repository(folder, {**sources, "exact": checked()})
    arguments = ("serve", "--model-repository", repository, "--", *CONTROL[control])
    # A probe is blamed if Triton dies within 2.5 s of it, or once it has hung. These must overlap.
    health = {**faults.QUICK, "hung_after_ms": 2000}
    server = Gateway(folder, arguments=arguments, workers=1, health=health, models={"exact": EXACT})
    return server, [Control(repository, name) for name in (*sources, "exact")]


def restarts(server):
    return faults.messages(server, "restarting Triton")


def wait_for_probes(control):
    goal = len(control.lines()) + PROBES_PAST_A_RESTART
    wait_for(lambda: len(control.lines()) >= goal)


def test_a_model_that_begins_to_raise_gets_one_restart_and_a_wrong_output_none(tmp_path):
    server, (control, exact) = supervised(tmp_path, m=checked())
    with server:
        exact.set("nonsense")
        wait_for_state(server, "exact", "failed")
        wait_for_probes(exact)
        assert not restarts(server)
        assert server.status("triton") == 200
        exact.clear("nonsense")

        control.set("fault")
        wait_for(lambda: len(control.lines("starts")) == 2, 30)
        wait_for(lambda: server.infer("m", X).status_code == 200)
        wait_for(lambda: deep_entry(server, "m")[1]["reason"] == "it passes its probe")
        assert len(restarts(server)) == 1

        control.set("broken")  # as when its database is down
        wait_for(lambda: len(control.lines("starts")) == 3, 30)
        wait_for(lambda: server.infer("exact", X).status_code == 200)
        wait_for_probes(exact)
        assert len(restarts(server)) == 2
        assert server.status("triton") == 200
        wait_for_state(server, "m", "failed")

        control.clear("broken")
        wait_for(lambda: is_in(server, "m", "healthy"), 20)  # with no caller to show it
        assert server.infer("m", X).status_code == 200


def test_a_response_cache_does_not_hide_that_a_process_has_died(tmp_path):
    source = checked(lifelike.CACHED, "INT32", [1], below=2, beyond="crash")
    repository = write_repository(tmp_path, {"m": source})
    control = Control(repository, "m")
    # The restart comes later than a run of probes that the cache answers would clear the fault.
    health = {**faults.QUICK, "restart_after_ms": 4000}
    arguments = ("serve", "--model-repository", repository, "--", *lifelike.WITH_CACHE)
    with Gateway(tmp_path, arguments=arguments, workers=1, health=health) as server:
        wait_for(lambda: len(control.lines("starts")) == 2, 30)
        wait_for(lambda: server.infer("m", {"X": [1]}).status_code == 200)
        assert not restarts(server)


@pytest.mark.parametrize("control", CONTROL)
def test_a_generated_probe_that_crashed_or_hung_its_model_is_not_sent_again(tmp_path, control):
    sources = {harm: checked(zeros=harm) for harm in ("crash", "hang")}
    server, (crash, hang, exact) = supervised(tmp_path, control, **sources)
    server.start(ready=False)
    try:
        wait_for(lambda: len(crash.lines("starts")) == len(hang.lines("starts")) == 2, 45)
        wait_for(lambda: server.status("ready") == 200)
        wait_for_probes(exact)
        assert len(restarts(server)) == (control == "none")
        assert crash.lines() == hang.lines() == ["probe"]
        for model in ("crash", "hang"):
            assert "not sent again" in deep_entry(server, model)[1]["reason"]
            assert server.infer(model, X).status_code == 200
    finally:
        server.__exit__()


def test_sixty_ensembles_on_one_step_and_the_demos_image_summary_become_healthy(tmp_path):
    triton = Triton(tmp_path / "triton", lifelike.ensembles(60))
    for model in Path(gateway.demo.__file__).parent.glob("models/image_*"):
        shutil.copytree(model, triton.repository / model.name)
    (triton.repository / "image_summary/1").mkdir(exist_ok=True)
    with triton, Gateway(tmp_path / "gateway", triton, workers=1) as server:
        (replica,) = server.http.get("/health/deep").json()["replicas"].values()
        assert replica["models"]["image_summary"]["reason"] == "it passes its probe"
        wait_for(lambda: server.metric("model_health", state="healthy") == 64, every=0.2)
        assert server.status("deep") == 200
        assert server.infer("ensemble59", X).status_code == 200
    assert not {"hung", "failed"} & {line.get("state") for line in server.log_lines()}
