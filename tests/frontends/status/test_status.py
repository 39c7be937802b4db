"""GET /status and what goes with it, on two real Tritons and two workers."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health.faults import PHOTO_MODELS, RELUCTANT, callers
from tests.loading.rig import ALL_VERSIONS, Site, X, bearer, replicas, together
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.servers import Gateway, wait_for

pytestmark = pytest.mark.slow

SOURCES = {
    "split": models.puppet(ALL_VERSIONS),
    "private": models.puppet("max_batch_size: 4 dynamic_batching {}"),
    "no_probe": models.puppet(),
    "decode": PHOTO_MODELS["decode"],
    "total": models.total(),
    "spare": RELUCTANT,
}
LOADED = [f"--load-model={name}" for name in SOURCES if name != "spare"]
ALIASES = {
    "split": [{"model": "split", "version": v, "weight": w} for v, w in ((1, 75), (2, 25))],
    "front": "private",
}


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tritons")
    with replicas(folder, SOURCES, *LOADED, second_versions=["split"]) as pair:
        yield pair


@pytest.fixture(scope="module")
def site(tritons, tmp_path_factory):
    with Site(
        tmp_path_factory.mktemp("site"),
        *tritons,
        tenants={"small": {"models": ["split", "front"], "share": 3}},
        aliases=ALIASES,
        health={"probe_interval_ms": 200},
        models={"private": {"merge": True}, "no_probe": {"probe": "off", "max_inflight": 2}},
    ) as server:
        wait_for(lambda: status(server)["workers"] == 2 and status(server)["state"] == "ok")
        yield server


def status(site, tenant="ops"):
    return site.http.get("/status", headers=bearer(tenant)).raise_for_status().json()


def named(entries, name):
    return next(each for each in entries if each["name"] == name)


def entry(site, name):
    return named(status(site)["models"], name)


def wait_for_event(site, kind, pattern, tenant="ops"):
    def found():
        events = status(site, tenant)["events"]
        return [e for e in events if e["kind"] == kind and re.search(pattern, e["message"])]

    return wait_for(found)[0]


def test_figures_and_the_real_split_are_summed_over_the_workers(site):
    ran = together(lambda _: site.ran("split"), range(40))
    site.infer("split", X, version=2, parameters={"sleep_ms": 300}).raise_for_status()
    assert_error(site.infer("split", {"X": "text"}, version=1), 400, "invalid_request")
    site.infer("split", X, bearer("small"), version=1).raise_for_status()

    def agreed():
        reports = [status(site) for _ in range(6)]
        return all(named(each["models"], "split")["requests"] == 43 for each in reports) and reports

    report = wait_for(agreed)[-1]
    model, alias = named(report["models"], "split"), named(report["aliases"], "split")
    assert (model["errors"], model["invalid"], model["state"]) == (0, 1, "healthy")
    assert model["p50_ms"] < 275 < model["p99_ms"]
    assert [(v["version"], v["requests"], len(v["replicas"])) for v in model["versions"]] == [
        ("2", ran.count("split/2") + 1, 2),
        ("1", ran.count("split/1") + 2, 2),
    ]
    assert [(t["configured_share"], t["real_share"]) for t in alias["targets"]] == [
        (0.75, ran.count("split/1") / 40),
        (0.25, ran.count("split/2") / 40),
    ]
    assert named(report["tenants"], "user")["model_seconds"] >= 0.3

    own = status(site, "small")
    assert [(t["name"], t["share"], t["requests"]) for t in own["tenants"]] == [("small", 3, 1)]
    assert [(m["name"], m["requests"]) for m in own["models"]] == [("split", 1)]
    assert own["total"]["requests"] == 1
    assert not re.search("private|user|ops", json.dumps(own))


def test_it_shows_merging_shared_memory_and_the_queue(site, tritons):
    assert not entry(site, "private")["shared_memory"]
    site.infer("private", {"X": [1.0] * 200_000}).raise_for_status()
    wait_for(lambda: entry(site, "private")["shared_memory"])
    assert (entry(site, "private")["merged"], entry(site, "split")["merged"]) == (True, False)

    with ThreadPoolExecutor(12) as pool:
        try:
            for triton in tritons:
                triton.control("no_probe").set("hang")
            for _ in range(12):
                pool.submit(site.infer, "no_probe", X)
            wait_for(
                lambda: entry(site, "no_probe")["queued"] == site.metric("queued_requests") > 7
            )
        finally:
            for triton in tritons:
                triton.control("no_probe").clear("hang")
    wait_for(lambda: entry(site, "no_probe")["queued"] == 0)


def test_a_sick_model_comes_first_with_where_since_when_and_what_to_do(site, tritons):
    first, second = (triton.control("private") for triton in tritons)
    try:
        first.set("poisoned")
        report = wait_for(lambda: (found := status(site))["problems"] and found)
        where = f'model "private" has failed on {tritons[0].address}'
        assert report["summary"] == f"Partly working: {where}."
        [problem] = report["problems"]
        assert "CUDA" in problem["reason"] and "restart Triton" in problem["fix"]
        assert problem["since"] <= report["time"]
        assert (report["models"][0]["name"], report["models"][0]["state"]) == (
            "private",
            "degraded",
        )
        assert "CUDA" in wait_for_event(site, "health", '"private" version 1 has failed')["detail"]

        second.set("poisoned")
        wait_for(lambda: status(site)["models"][0]["state"] == "failed")
        wait_for(lambda: 'alias "front" is down' in status(site, "small")["summary"])
        assert "CUDA" not in json.dumps(status(site, "user"))
        assert "private" not in json.dumps(status(site, "small"))
    finally:
        first.clear("poisoned")
        second.clear("poisoned")
    wait_for(lambda: status(site)["state"] == "ok")


def test_a_refused_reload_is_a_problem_whose_reason_only_an_admin_sees(site):
    (site.folder / "gateway.yaml").write_text("secret_word: 1\n")
    assert "secret_word" in wait_for_event(site, "reload", "was refused")["detail"]
    wait_for(lambda: "secret_word" in json.dumps(status(site)["problems"]))
    report = wait_for(lambda: (found := status(site, "user"))["problems"] and found)
    assert "secret_word" not in json.dumps(report)
    site.change()
    wait_for_event(site, "reload", "was reloaded")
    wait_for(lambda: not status(site)["problems"])


@pytest.mark.parametrize("name", ["split", "front", "decode", "total", "no_probe"])
def test_the_example_works(site, name):
    described = site.http.get("/status/example", params={"model": name}).json()
    assert described["verified"] == (name != "no_probe")
    reply = site.http.post("/infer", content=described["example"])
    assert reply.status_code == 200, reply.text


def test_a_supplied_probe_is_the_example_only_for_an_admin(site):
    def example(tenant):
        return site.http.get("/status/example?model=split", headers=bearer(tenant)).json()[
            "example"
        ]

    site.change(models={"split": {"probe": {"inputs": {"X": [4, 2]}}}})
    wait_for(lambda: json.loads(example("ops"))["inputs"] == {"X": [4, 2]})
    assert json.loads(example("user"))["inputs"] == {"X": [0]}
    site.change()


def test_models_that_load_on_demand_are_listed_and_a_failed_load_is_a_problem(site, tritons):
    site.change(loading={"on_demand": True})
    wait_for(lambda: status(site)["models"][-1]["state"] == "unloaded")
    assert status(site)["summary"].endswith("5 of 6 models are ready, and the rest load on demand.")
    for triton in tritons:
        triton.control("spare").set("broken")
    assert_error(site.infer("spare", X), 503, "unavailable")
    assert "weights" in wait_for_event(site, "load", "could not be loaded for a request")["detail"]
    wait_for(lambda: '"spare" failed to load on' in status(site)["summary"])
    assert "weights" not in json.dumps(status(site, "user"))
    for triton in tritons:
        triton.control("spare").clear("broken")
    site.control("load", "spare").raise_for_status()
    wait_for_event(site, "load", '"spare" was loaded for an admin')
    wait_for(lambda: entry(site, "spare")["state"] == "healthy")
    site.change()


def test_the_page_needs_no_key_and_docs_asks_a_browser_for_one(site):
    nobody = {"Authorization": ""}
    page = site.http.get("/", headers=nobody)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and not re.search(r"unsafe|\*|http|data:", policy)
    docs = site.http.get("/docs", headers={**nobody, "Accept": "text/html"})
    assert (page.status_code, docs.status_code) == (200, 401)
    links = re.findall(r'(?:src|href)="([^"#]+\.\w+)"', page.text + docs.text)
    assert {"js", "css"} <= {link.rpartition(".")[2] for link in links}
    for link in links:
        asset = site.http.get(page.url.join(link), headers=nobody)
        again = site.http.get(asset.url, headers={"If-None-Match": asset.headers["etag"]})
        assert (asset.url.port, asset.status_code, again.status_code) == (site.port, 200, 304)
    assert_error(site.http.post("/", headers=nobody), 401, "unauthorized")
    assert_error(site.http.post("/status"), 405, "invalid_request")
    assert_error(site.http.get("/status/assets/../page.py"), 404, "not_found")


def test_a_users_own_routes_win_and_still_need_a_key(tritons, tmp_path):
    (tmp_path / "keys").write_text("a-key\n")
    script = Gateway(tmp_path, tritons[0], auth={"api_keys_file": "keys"})
    script.command = [sys.executable, "-m", "tests.frontends.status.own_routes", "a-key"]
    try:
        assert script.launch().process.wait(90) == 0, script.log()
    finally:
        script.__exit__()


def test_an_ejection_is_an_event(site, tritons):
    control = tritons[0].control("no_probe")
    control.set("poisoned")
    try:
        with callers(4, lambda: site.infer("no_probe", X)):
            ejection = wait_for_event(site, "ejection", '"no_probe" version 1 is ejected')
    finally:
        control.clear("poisoned")
    assert ejection["replica"] == tritons[0].address


def test_figures_outlast_a_worker_and_errors_count_while_triton_is_down(site, tritons):
    before = entry(site, "split")
    for worker in site.workers():
        worker.kill()
    wait_for_event(site, "restart", "a worker was killed by SIGKILL")
    wait_for(lambda: site.status("ready") == 200)
    assert entry(site, "split")["requests"] == before["requests"] > 0

    for triton, state in zip(tritons, ("degraded", "down"), strict=True):
        triton.stop()
        wait_for(lambda state=state: status(site)["state"] == state, every=0)
        # Each worker has made a report just before, and must not give that one again.
        assert {status(site)["state"] for _ in range(12)} == {state}
    assert re.match("Not working: Triton at .* is not reachable", status(site)["summary"])
    wait_for_event(site, "health", "Triton is not reachable")
    assert_error(site.infer("total", {"X": [1]}), 503, "unavailable")
    wait_for(lambda: entry(site, "total")["errors"] == 1)
