"""An admin's load and unload, on two real Tritons and through two workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.loading.rig import ALL_VERSIONS, CONTROL, Site, X, bearer, held, replicas
from tests.support import repository as models
from tests.support.client import assert_error, events
from tests.support.servers import Triton, wait_for

pytestmark = pytest.mark.slow

SOURCES = {name: models.puppet(ALL_VERSIONS) for name in ("first", "m", "slow", "odd")}
SOURCES["stream"] = models.counter()
REQUIRED = {"required_models": ["first"]}


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    with replicas(tmp_path_factory.mktemp("tritons"), SOURCES, "--load-model=first") as pair:
        yield pair


@pytest.fixture(scope="module")
def site(tritons, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    settings = {"aliases": {"nick": "m"}, "models": {"slow": {"max_inflight": 2}}}
    with Site(folder, *tritons, health=REQUIRED, **settings) as server:
        yield server


def results(reply):
    return {each["replica"]: each["result"] for each in reply.json()["replicas"]}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritonclient_loads_and_unloads_on_every_replica(site, tritons, protocol):
    address = site.grpc_address if protocol == "grpc" else f"127.0.0.1:{site.port}"
    admin, user = ({"authorization": bearer(name)["Authorization"]} for name in ("ops", "user"))
    with getattr(tritonclient, protocol).InferenceServerClient(address) as client:
        with pytest.raises(InferenceServerException, match="only an admin"):
            client.load_model("m", headers=user)
        for files in (None, {"file:1/model.py": b"x"}, {"file:1/model.py": bytes(100_000)}):
            with pytest.raises(InferenceServerException, match="run code on the server"):
                client.load_model("m", headers=admin, config="{}", files=files)
        assert not any("m" in held(each) for each in tritons)
        client.load_model("m", headers=admin)
        assert all("m" in held(each) for each in tritons)
        assert {site.ran("m") for _ in range(10)} == {"m/1"}
        client.unload_model("m", headers=admin)
        assert not any("m" in held(each) for each in tritons)
    assert {site.http.get("/v2/models/m/ready").status_code for _ in range(10)} == {404}


def test_only_a_name_in_the_repository_reaches_triton(site):
    before = len(site.events("load"))
    assert_error(site.control("load", "frist"), 404, "not_found", 'did you mean "first"')
    assert_error(site.control("unload", "frist"), 404, "not_found")
    assert_error(site.control("load", "frist", "user"), 403, "forbidden")
    path = pytest.raises(InferenceServerException, match="is not found")
    with tritonclient.grpc.InferenceServerClient(site.grpc_address) as client, path:
        client.load_model("../models/m", headers={"authorization": "Bearer ops-key"})
    for body in ({"parameters": {"force": True}}, {"parameters": 1}, {"paramters": {}}, [1]):
        assert_error(site.control("load", "m", json=body), 400, "invalid_request")
    assert_error(site.control("load", "m", json={"config": "{}"}), 403, "forbidden")
    assert len(site.events("load")) == before


def test_the_reply_says_what_happened_on_each_replica(site, tritons):
    good, bad = tritons
    bad.control("odd").set("broken")
    reply = site.control("load", "odd")
    assert_error(reply, 502, "model_error", bad.address, "the weights are missing")
    assert results(reply) == {good.address: "loaded", bad.address: "failed"}
    assert site.metric("model_loads_total", model="odd", result="error") == 1
    assert site.events("load", model="odd", replica=good.address, why="admin", result="ok")
    bad.control("odd").clear("broken")
    wait_for(lambda: "odd" in held(bad))


def test_a_new_version_is_there_for_every_worker_once_its_load_returns(site, tritons):
    site.control("load", "nick").raise_for_status()
    for triton in tritons:
        models.write_model(triton.repository, "m", SOURCES["m"], 2)
    site.control("load", "m").raise_for_status()
    assert {site.ran("nick") for _ in range(10)} == {"m/2"}


def test_an_unload_lets_running_and_queued_requests_finish(site, tritons):
    site.control("load", "slow").raise_for_status()
    for triton in tritons:
        triton.control("slow").set("hang")
    with ThreadPoolExecutor(14) as pool:
        replies = [pool.submit(site.infer, "slow", X) for _ in range(14)]
        gauges = "inflight_requests", "queued_requests"
        wait_for(lambda: sum(site.metric(name, model="slow") for name in gauges) >= 14)
        assert site.metric("queued_requests", model="slow")
        assert set(results(site.control("unload", "slow")).values()) == {"unloading"}
        assert_error(site.infer("slow", X), 404, "not_found", "being unloaded")
        for triton in tritons:
            triton.control("slow").clear("hang")
        assert {each.result().status_code for each in replies} == {200}
    wait_for(lambda: len(site.events("unload", model="slow")) == 2)


def test_an_unload_does_not_wait_for_a_stream_and_the_stream_finishes(site, tritons):
    site.control("load", "stream").raise_for_status()
    body = {"model": "stream", "parameters": {"count": 10, "pause_ms": 250}}
    headers = {"Accept": "text/event-stream"}
    with site.http.stream("POST", "/infer", json=body, headers=headers) as reply:
        received = events(reply.iter_lines())
        next(received)
        assert set(results(site.control("unload", "stream")).values()) == {"unloaded"}
        assert list(received)[-1] == ("done", {"responses": 10})


def test_a_replica_that_restarts_or_joins_is_brought_in_line(site, tritons, tmp_path):
    site.control("load", "odd").raise_for_status()
    tritons[1].stop()
    wait_for(lambda: all(site.metric("replica_up") == 1 for _ in range(5)))
    reply = site.control("unload", "first")
    assert results(reply) == {tritons[0].address: "unloaded", tritons[1].address: "pending"}
    tritons[1].start()
    with Triton(tmp_path, SOURCES, *CONTROL) as third:
        site.change(triton=[each.address for each in (*tritons, third)])
        wait_for(lambda: held(tritons[1]) == held(third) == held(tritons[0]))
        assert "odd" in held(third) and "first" not in held(third)
        site.change()


def test_unloading_everything_leaves_the_gateway_ready(site, tritons):
    for name in SOURCES:
        site.control("unload", name).raise_for_status()
    wait_for(lambda: not site.metric("model_health"))
    assert not held(tritons[0]) and site.status("ready") == 200
    assert not [line for line in site.log_lines() if line["message"].startswith("not ready")]


def test_another_triton_is_told_which_flag_it_lacks(triton, tmp_path):
    with Site(tmp_path, triton, workers=1) as site:
        for action in ("load", "unload"):
            reply = site.control(action, "puppet")
            assert_error(reply, 400, "invalid_request", "--model-control-mode=explicit")
        assert site.ran("puppet") == "puppet/1"
