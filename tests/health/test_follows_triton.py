"""The gateway follows Triton's comings and goings, and those of its models."""

import numpy as np
import pytest

from tests.health import faults
from tests.health.faults import X, callers, failures, logged_states, wait_for_state
from tests.health.lifelike import checked
from tests.support import repository as models
from tests.support.client import assert_error, fp32_request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The gateway comes first."""
    sources = {"first": models.puppet(), "later": models.puppet()}
    triton = Triton(tmp_path_factory.mktemp("triton"), sources, "--model-control-mode=explicit")
    health = {"probe_interval_ms": 200}
    gateway = Gateway(tmp_path_factory.mktemp("gateway"), triton, health=health)
    gateway.start(ready=False)
    try:
        alone = gateway.http.get("/health/ready"), gateway.infer("first", X)
        with triton:
            yield gateway, triton, alone
    finally:
        gateway.__exit__()


def order(triton, action, model):
    response = triton.request("POST", f"/v2/repository/models/{model}/{action}")
    assert response.status_code == 200, response.text


def test_without_triton_or_models_the_gateway_runs_but_is_not_ready(servers):
    gateway, triton, alone = servers
    for response in alone:
        assert_error(response, 503, "unavailable", "no Triton is reachable")
    wait_for(lambda: "no model loaded" in gateway.http.get("/health/ready").text)
    assert gateway.status("triton") == 200
    order(triton, "load", "first")
    assert gateway.infer("first", X).status_code == 200
    wait_for(lambda: gateway.status("ready") == 200)


def test_a_later_model_counts_from_its_first_probe_until_it_is_unloaded(servers):
    gateway, triton, _ = servers
    order(triton, "load", "first")
    wait_for(lambda: gateway.status("ready") == 200)
    control = triton.control("later")
    with callers(1, lambda: gateway.status("ready"), pause=0.05) as statuses:
        control.set("hang")
        order(triton, "load", "later")
        wait_for(lambda: "probe" in control.lines())
        assert faults.is_in(gateway, "later", "absent")
        control.clear("hang")
        wait_for_state(gateway, "later", "healthy")
        order(triton, "unload", "later")
        wait_for(lambda: logged_states(gateway, "later") == ["healthy", "absent"])
    assert set(statuses) == {200}
    assert_error(gateway.infer("later", X), 404, "not_found")


def test_a_new_version_and_a_new_config_are_served_without_an_error(servers):
    gateway, triton, _ = servers
    order(triton, "load", "first")
    wait_for(lambda: gateway.status("ready") == 200)
    with callers(2, lambda: gateway.infer("first", X), pause=0.02) as responses:
        models.write_model(triton.repository, "first", models.puppet(), version=2)
        order(triton, "load", "first")
        wait_for(lambda: responses and responses[-1].json().get("version") == "2")
    assert not failures(responses)
    wait_for(lambda: gateway.infer("first", X, version="1").status_code == 404)

    optional = models.tensor("input", "EXTRA", "FP32", [1], "optional: true")
    models.write_model(triton.repository, "first", models.puppet(optional), version=2)
    order(triton, "load", "first")
    wait_for(lambda: gateway.infer("first", {**X, "EXTRA": 1}).status_code == 200)
    assert not faults.messages(gateway, "not ready")


def test_shared_memory_is_in_use_again_when_triton_returns(servers):
    gateway, triton, _ = servers

    def shared_requests_after_one_more():
        order(triton, "load", "first")
        wait_for(lambda: gateway.status("ready") == 200)
        large = fp32_request(np.ones(200_000))
        assert gateway.http.post("/v2/models/first/infer", **large).status_code == 200
        return gateway.metric("shm_requests_total")

    before = shared_requests_after_one_more()
    triton.stop()
    wait_for(lambda: gateway.status("ready") == 503)
    assert_error(gateway.infer("first", X), 503, "unavailable")
    triton.start()
    assert shared_requests_after_one_more() == before + 1 == 2


def test_a_probe_that_crashed_the_only_model_is_sent_again_once_that_is_loaded_anew(tmp_path):
    triton = Triton(tmp_path, {"m": checked(zeros="crash")}, "--model-control-mode=explicit")
    with triton:
        order(triton, "load", "m")
        gateway = Gateway(tmp_path, triton, health=faults.QUICK)
        gateway.start(ready=False)
        try:
            wait_for_state(gateway, "m", "failed")
            order(triton, "unload", "m")
            wait_for(lambda: "absent" in logged_states(gateway, "m"))
            models.write_model(triton.repository, "m", checked())
            order(triton, "load", "m")
            wait_for_state(gateway, "m", "healthy")
        finally:
            gateway.__exit__()
