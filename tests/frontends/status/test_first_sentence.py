"""What each viewer reads first, on a real Triton."""

import pytest

from tests.loading.rig import ALL_VERSIONS, CONTROL, Site, X, bearer
from tests.support import repository as models
from tests.support.servers import Triton, wait_for

pytestmark = pytest.mark.slow

SOURCES = {name: models.puppet(ALL_VERSIONS) for name in ("good", "bad", "two")}
FAIL = {"parameters": {"fail": "no"}}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    server = Triton(tmp_path_factory.mktemp("triton"), SOURCES, *CONTROL, "--load-model=*")
    models.write_model(server.repository, "two", SOURCES["two"], 2)
    with server:
        yield server


@pytest.fixture(scope="module")
def site(triton, tmp_path_factory):
    settings = {
        "tenants": {
            "through": {"models": ["front"]},
            "eager": {"models": ["good"], "requests_per_second": 0.01},
            "calm": {"models": ["good"]},
            "canary": {"models": ["two"], "admin": True},
        },
        "aliases": {
            "front": "bad",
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
    own = report(site, "through", 'Not working: alias "front"')
    assert own["aliases"][0]["state"] == "degraded"
    assert {each["fix"] for each in own["problems"]} == {"tell an admin"}
    assert report(site, "ops", "Partly working")["total"]["errors"] == 4
    assert report(site, "canary", "Working")["total"]["errors"] == 0


def test_a_tenant_over_its_rate_is_told_and_no_other_is(site):
    codes = [site.infer("good", X, bearer("eager")).status_code for _ in range(5)]
    assert codes == [200, *[429] * 4]
    own = report(
        site, "eager", "Partly working: 80% of your requests are refused as over your rate"
    )
    (model,) = own["models"]
    assert model["refusals"] == model["versions"][0]["refusals"] == 4
    assert not report(site, "calm", "Working")["problems"]


def test_a_sick_version_of_an_alias_is_named_and_other_teams_work_on(site, triton):
    code = triton.repository / "two/2/model.py"
    code.write_text(code.read_text().replace('"hang"', '"hang-2"'))
    for action in ("unload", "load"):
        site.control(action, "two").raise_for_status()
    site.change(health={"probe_interval_ms": 200, "hung_after_ms": 2500})
    report(site, "canary", "Working")
    triton.control("two").set("hang-2")
    own = report(site, "canary", 'Partly working: model "two" version 2 is hung')
    assert own["problems"][0]["fix"] == 'take its weight away in the alias "two"'
    assert not report(site, "calm", "Working")["problems"]
    triton.control("two").clear("hang-2")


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
        report(site, "user", "Working")
    finally:
        site.__exit__()
