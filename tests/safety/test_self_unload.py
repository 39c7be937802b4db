"""A model that unloads itself comes back, where the gateway owns loading."""

import shutil

import pytest

from tests.loading.rig import CONTROL, XY, Site, X, held, pipeline
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.servers import Triton, wait_for

pytestmark = pytest.mark.slow

ENGINE = models.ModelSource("delegate", XY)
NAMES = ("engine", "removed", "emptied", "step", "dropped", "canary", "well", "renewed")
SOURCES = dict.fromkeys(NAMES, ENGINE) | {"whole": pipeline("step")}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """It supervises its Triton."""
    folder = tmp_path_factory.mktemp("supervised")
    repository = models.write_repository(folder, SOURCES)
    arguments = ("serve", "--model-repository", repository, "--", *CONTROL[1:])
    with Site(folder, arguments=arguments, aliases={"either": ["well", "canary"]}) as server:
        server.repository = repository
        yield server


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = dict.fromkeys(("kept", "named", "plain", "own", "given", "well"), ENGINE)
    with Triton(tmp_path_factory.mktemp("triton"), sources, *CONTROL) as server:
        yield server


def unload_itself(site, name):
    site.infer(name, X, parameters={"unload": True}).raise_for_status()


def fails_to_load(site, name, times=1):
    wait_for(lambda: len(site.events("load", model=name, result="error")) >= times)


def is_loaded(site, name):
    index = site.http.post("/v2/repository/index", json={"ready": True}).json()
    return name in {each["name"] for each in index}


def goes_and_comes_back(site, control, name):
    control.set("broken")
    unload_itself(site, name)
    wait_for(lambda: site.status("ready") == 503)
    fails_to_load(site, name, 2)
    assert {site.status("ready") for _ in range(6)} == {503}
    assert_error(site.infer(name, X), 503, "unavailable")
    control.clear("broken")
    wait_for(lambda: site.status("ready") == 200)
    assert is_loaded(site, name)


def test_it_is_loaded_again_and_the_gateway_is_unready_until_then(site):
    goes_and_comes_back(site, models.Control(site.repository, "engine"), "engine")
    assert len(site.events("load", model="engine")) <= 4
    assert site.ran("engine") == "engine/1"


def test_a_step_comes_back_with_its_ensemble(site):
    unload_itself(site, "step")
    wait_for(lambda: site.events("load", model="step") or site.events("load", model="whole"))
    wait_for(lambda: site.infer("whole", X).is_success and site.status("ready") == 200)


@pytest.mark.parametrize(("name", "part"), [("removed", ""), ("emptied", "1")])
def test_one_whose_files_are_gone_does_not_keep_the_gateway_unready(site, name, part):
    shutil.rmtree(site.repository / name / part)
    unload_itself(site, name)
    wait_for(lambda: not site.metric("model_health", model=name))
    wait_for(lambda: site.status("ready") == 200)


def test_an_alias_with_another_target_keeps_the_gateway_ready(site):
    control = models.Control(site.repository, "canary")
    control.set("broken")
    unload_itself(site, "canary")
    fails_to_load(site, "canary")
    assert site.status("ready") == 200 and site.ran("either") == "well/1"
    control.clear("broken")
    wait_for(lambda: is_loaded(site, "canary"))


def test_what_an_admin_or_a_version_policy_unloads_stays_away(site):
    wait_for(lambda: site.status("ready") == 200)
    logged = len(site.log_lines())
    for name in ("dropped", "step"):
        site.control("unload", name).raise_for_status()
    models.write_model(site.repository, "renewed", ENGINE, 2)
    site.control("load", "renewed").raise_for_status()
    unload_itself(site, "canary")  # by the time that it is back, the others would be too

    def loads():
        lines = site.log_lines()[logged:]
        return [x["model"] for x in lines if (x.get("event"), x.get("result")) == ("load", "ok")]

    wait_for(lambda: "canary" in loads())
    lines = site.log_lines()[logged:]
    assert loads() == ["renewed", "canary"]
    assert not [x for x in lines if x["message"].startswith("not ready")]
    assert not any(is_loaded(site, name) for name in ("dropped", "step", "whole"))


def test_on_demand_a_kept_or_named_model_comes_back_without_a_request(triton, tmp_path):
    settings = {
        "loading": {"on_demand": True},
        "models": {"kept": {"keep_loaded": True}},
        "health": {"required_models": ["kept", "named"]},
    }
    with Site(tmp_path, triton, **settings) as site:
        unload_itself(site, "plain")
        for name in ("kept", "named"):
            site.ran(name)
            goes_and_comes_back(site, triton.control(name), name)
        assert held(triton) == {"kept", "named"}
        site.change(loading={"on_demand": True, "idle_ms": 300})
        wait_for(lambda: held(triton) == {"kept"} and not held(triton, "UNLOADING"))
        unload_itself(site, "kept")
        wait_for(lambda: len(site.events("load", model="kept", result="ok")) == 3)
        wait_for(lambda: site.status("ready") == 200)
        assert len(site.events("load", model="named", result="ok")) == 2  # an eviction holds


def test_on_another_triton_only_what_an_admin_loaded_comes_back(triton, tmp_path):
    for name in ("own", "well"):
        triton.request("POST", f"/v2/repository/models/{name}/load").raise_for_status()
    with Site(tmp_path, triton) as site:
        site.control("load", "given").raise_for_status()
        unload_itself(site, "own")
        goes_and_comes_back(site, triton.control("given"), "given")
        assert "own" not in held(triton) and not site.events("load", model="own")
