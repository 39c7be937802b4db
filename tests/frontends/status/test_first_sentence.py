"""What each viewer reads first, on a real Triton."""

import json
import socket

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException

from tests.loading.rig import ALL_VERSIONS, CONTROL, Site, X, bearer, pipeline
from tests.support import repository as models
from tests.support.servers import Triton, wait_for

pytestmark = pytest.mark.slow

SOURCES = {name: models.puppet(ALL_VERSIONS) for name in ("good", "bad", "two", "old", "inner")}
SOURCES["chain"] = pipeline("inner")
QUICK = {"probe_interval_ms": 200, "hung_after_ms": 2500}
FAIL = {"parameters": {"fail": "no"}}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    server = Triton(tmp_path_factory.mktemp("triton"), SOURCES, *CONTROL, "--load-model=*")
    for name in "two", "old":
        models.write_model(server.repository, name, SOURCES[name], 2)
    with server:
        yield server


@pytest.fixture(scope="module")
def site(triton, tmp_path_factory):
    settings = {
        "tenants": {
            "through": {"models": ["front"]},
            "eager": {"models": ["good"], "requests_per_second": 0.01},
            "calm": {"models": ["good"]},
            "pinning": {"models": ["gate"]},
            "veteran": {"models": ["old"]},
            "watcher": {"models": ["old"], "admin": True},
            "chained": {"models": ["chain"]},
            "silent": {"models": ["bad"]},
            "hasty": {"models": ["two"], "requests_per_second": 0.01},
            "lost": {"models": ["gone"]},
            "canary": {"models": ["two"], "admin": True},
        },
        "aliases": {
            "front": "bad",
            "gate": "bad",
            "two": [{"model": "two", "version": v, "weight": w} for v, w in ((1, 90), (2, 10))],
        },
        "health": {"probe_interval_ms": 200},
    }
    with Site(tmp_path_factory.mktemp("site"), triton, workers=1, **settings) as server:
        yield server


def report(site, tenant, begins):
    def found():
        body = site.http.get("/status", headers=bearer(tenant)).json()
        return body["summary"].startswith(begins) and body

    return wait_for(found)


def test_a_tenant_whose_only_alias_fails_and_an_admin_who_cannot_see_it(site):
    for _ in range(4):
        assert site.infer("front", X, bearer("through"), **FAIL).status_code == 502
    own = report(site, "through", 'Not working: alias "front" fails 100% of your requests.')
    assert own["aliases"][0]["state"] == "degraded"
    assert {each["fix"] for each in own["problems"]} == {"tell an admin"}
    assert report(site, "ops", "Partly working")["total"]["errors"] == 4
    other = report(site, "canary", "Working")
    assert other["total"]["errors"] == sum(each["errors"] for each in other["tenants"]) == 0


def test_failures_over_grpc_stand_until_a_request_works(site):
    def is_long_ago():
        history = report(site, "silent", "")["total"]["history"]
        return history and not any(history["requests_per_second"][-4:])

    x = InferInput("X", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))
    with InferenceServerClient(site.grpc_address) as client:
        for _ in range(3):
            with pytest.raises(InferenceServerException):
                client.infer("bad", [x], headers={"authorization": "Bearer silent-key"}, **FAIL)
    wait_for(is_long_ago)
    assert report(site, "silent", "")["summary"].startswith('Not working: model "bad" fails 100%')
    site.infer("bad", X, bearer("silent")).raise_for_status()
    report(site, "silent", "Working")


def test_requests_that_name_a_version_count_for_their_alias(site):
    for _ in range(4):
        assert site.infer("gate", X, bearer("pinning"), version=1, **FAIL).status_code == 502
    own = report(site, "pinning", 'Not working: alias "gate" fails')
    assert own["total"]["errors"] == own["aliases"][0]["errors"] == 4
    assert "bad" not in json.dumps(own)


def test_an_old_version_that_fails_is_named_among_many_requests_that_work(site):
    for _ in range(60):
        site.infer("old", X).raise_for_status()
    for _ in range(3):
        assert site.infer("old", X, version=1, **FAIL).status_code == 502
    report(site, "watcher", 'Partly working: model "old" version 1 fails 100% of its requests')


def test_a_tenant_with_no_model_is_told(site):
    report(site, "lost", "Not working: there is no model that you may use.")


def test_a_hung_step_stops_its_ensemble_and_is_not_named_to_its_callers(site, triton):
    site.change(health=QUICK)
    triton.control("inner").set("hang")
    try:
        own = json.dumps(report(site, "chained", 'Not working: model "chain" is hung'))
        assert "inner" not in own and "restart Triton" not in own
    finally:
        triton.control("inner").clear("hang")
    report(site, "chained", "Working")


def test_a_tenant_over_its_rate_is_told_and_no_other_is(site):
    codes = [site.infer("good", X, bearer("eager")).status_code for _ in range(5)]
    assert codes == [200, *[429] * 4]
    own = report(
        site, "eager", "Partly working: 80% of your requests are refused as over your rate"
    )
    (model,) = own["models"]
    assert model["refusals"] == model["versions"][0]["refusals"] == 4
    assert not report(site, "calm", "Working")["problems"]
    noted = [each["what"] for each in report(site, "ops", "")["problems"]]
    assert 'tenant "eager" has 80% of its requests refused for its rate' in noted


def test_what_an_alias_refuses_is_in_its_own_row(site):
    for _ in range(5):
        site.infer("two", X, bearer("hasty"))
    own = report(site, "hasty", "Partly working: 80%")
    assert (own["aliases"][0]["refusals"], own["models"][0]["refusals"]) == (4, 0)


def hang_version_2(site, triton, name):
    code = triton.repository / name / "2/model.py"
    code.write_text(code.read_text().replace('"hang"', '"hang-2"'))
    for action in ("unload", "load"):
        site.control(action, name).raise_for_status()
    site.change(health=QUICK)
    site.infer(name, X, version=2).raise_for_status()
    triton.control(name).set("hang-2")


def test_a_sick_version_of_an_alias_is_named_and_other_teams_work_on(site, triton):
    hang_version_2(site, triton, "two")
    own = report(site, "canary", 'Partly working: model "two" version 2 is hung')
    (model,) = own["models"]
    assert model["state"] == "degraded"
    for each in own["problems"][0], model["versions"][0]["replicas"][0]:
        assert each["fix"] == 'take its weight away in the alias "two"'
    assert not report(site, "calm", "Working")["problems"]
    triton.control("two").clear("hang-2")


def test_a_caller_of_an_older_version_is_partly_served_while_the_newest_hangs(site, triton):
    hang_version_2(site, triton, "old")
    site.infer("old", X, bearer("veteran"), version=1).raise_for_status()
    report(site, "veteran", 'Partly working: model "old" version 2 is hung')
    triton.control("old").clear("hang-2")


def test_a_rollout_that_fails_is_called_a_rollout(triton, tmp_path):
    rollouts = {"next": {"from": "good", "to": "bad"}}
    tenants = {"own": {"models": ["next"]}}
    with Site(tmp_path, triton, tenants=tenants, store="store", rollouts=rollouts) as site:
        for _ in range(4):
            assert site.infer("next", X, bearer("own"), **FAIL).status_code == 502
        own = report(site, "own", 'Not working: rollout "next" fails 100% of your requests.')
        assert "good" not in json.dumps(own)


def test_requests_that_fail_before_they_name_a_model_count(triton, tmp_path):
    with Site(tmp_path, triton, workers=1) as site:
        for _ in range(3):
            with socket.create_connection(("127.0.0.1", site.port)) as caller:
                head = "POST /infer?timeout_ms=50 HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n"
                caller.sendall(f"{head}Authorization: Bearer user-key\r\n\r\n".encode())
                assert b" 504 " in caller.recv(4096)
        report(site, "user", "Partly working: the gateway fails 100% of your requests.")


def test_a_new_coordinator_never_says_that_working_models_do_not(triton, tmp_path):
    with Site(tmp_path, triton, workers=1) as site:
        report(site, "user", "Working: all")
        site.coordinator().kill()
        said = set()

        def has_taken_over():
            found = report(site, "user", "")
            said.add(found["summary"])
            return "coordinator" in str(found["events"]) and "Working: all" in found["summary"]

        wait_for(has_taken_over, every=0.01)
        assert all("Working: all" in each or "no longer follow" in each for each in said), said
        for _ in range(3):
            site.infer("bad", X, **FAIL)
        assert not report(site, "user", 'Partly working: model "bad" fails')["complete"]


def test_with_no_triton_nothing_can_be_loaded_on_demand(site, triton):
    site.control("unload", "good").raise_for_status()
    site.change(loading={"on_demand": True})
    report(site, "calm", "Working: 0 of 1 models")
    triton.stop()
    report(site, "calm", "Not working: Triton at")


def test_a_supervised_triton_that_is_loading_is_starting(tmp_path):
    repository = models.write_repository(tmp_path, {"good": SOURCES["good"]})
    (control := models.Control(repository, "good")).set("wait")
    site = Site(tmp_path, arguments=("serve", "--model-repository", repository), workers=1)
    try:
        site.start(ready=False)
        first = site.http.get("/status").json()
        assert first["summary"] == "Starting: Triton is loading its models."
        control.clear("wait")
        said = set()
        wait_for(lambda: said.add(report(site, "user", "")["state"]) or "ok" in said, every=0.01)
        assert said <= {"starting", "ok"}
    finally:
        site.__exit__()


def test_a_supervised_triton_that_refuses_the_gateway_is_not_starting(tmp_path):
    repository = models.write_repository(tmp_path, {"good": SOURCES["good"]})
    flags = "--model-repository", repository, "--", "--grpc-restricted-protocol=statistics:k=v"
    site = Site(tmp_path, arguments=("serve", *flags), workers=1)
    try:
        found = report(site.start(ready=False), "ops", "Not working: Triton at")
        assert found["summary"].endswith("refuses the gateway's calls.")
        assert "triton_metadata" in found["problems"][0]["fix"]
    finally:
        site.__exit__()


def test_a_model_that_each_request_kills_is_not_working_once_it_is_back(tmp_path):
    repository = models.write_repository(tmp_path, {"good": SOURCES["good"]})
    arguments = "serve", "--model-repository", repository

    def has_errors(steps):
        history = site.http.get("/status").json()["total"]["history"]
        return history and any(history["errors_per_second"][-steps:])

    with Site(tmp_path, arguments=arguments, workers=1, health=QUICK) as site:
        for outage in 1, 2:
            wait_for(lambda: not has_errors(steps=1))  # a recovery clears only those of past steps
            assert site.infer("good", X, parameters={"die": True}).is_server_error
            wait_for(lambda n=outage: site.log().count('\\"good\\" is healthy') > n)
        wait_for(lambda: not has_errors(steps=7), timeout=120)  # two errors alone fade by then
        found = wait_for(lambda: (each := report(site, "user", ""))["ready"] and each)
        assert found["summary"] == 'Not working: model "good" fails 100% of your requests.'
