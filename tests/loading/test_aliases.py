"""Aliases on two real Tritons, through two workers."""

import subprocess
from collections import Counter

import numpy as np
import pytest
import tritonclient.grpc

from tests.health.faults import QUICK, callers, failures, messages, wait_for_more
from tests.loading.rig import ALL_VERSIONS, Site, X, bearer, replicas
from tests.support import repository as models
from tests.support.client import assert_error, events, fp32_request
from tests.support.servers import COMMAND, Triton, wait_for

pytestmark = pytest.mark.slow

HANG = {"sleep_ms": 10**7}
CANARY_READY = "/v2/models/m/versions/2/ready"
KEYS = [f"user-{n}" for n in range(40)]


def split(model, *weights):
    return [{"model": model, "version": n, "weight": w} for n, w in enumerate(weights, 1)]


ALIASES = {
    "m": split("m", 50, 50),
    "plain": "other",
    "pinned": {"model": "m", "version": 1},
    "either": ["other", "spare"],
    "half-there": ["other", "missing"],
    "nowhere": "missing",
    "unlike": ["other", "sum"],
    "ahead": split("other", 1, 1),
    "sum": split("sum", 1, 1),
}


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    total = models.total()
    sources = {
        "m": models.puppet(ALL_VERSIONS),
        "other": models.puppet(),
        "spare": models.puppet(),
        "sum": models.ModelSource("total", total.config + ALL_VERSIONS),
    }
    folder = tmp_path_factory.mktemp("tritons")
    with replicas(folder, sources, "--load-model=*", second_versions=["m", "sum"]) as pair:
        yield pair


@pytest.fixture(scope="module")
def site(tritons, tmp_path_factory):
    tenants = {"guest": {"models": ["plain", "nowhere"]}}
    folder = tmp_path_factory.mktemp("gateway")
    with Site(folder, *tritons, aliases=ALIASES, tenants=tenants, health=QUICK) as server:
        wait_for(lambda: server.metric("version_health", state="healthy") == 12)
        yield server


def test_every_route_takes_an_alias_and_the_reply_names_what_ran(site):
    assert site.ran("plain") == "other/1"
    assert site.http.post("/infer?model=pinned", json={"inputs": X}).json()["version"] == "1"
    tensor = {"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}
    replies = [
        site.http.post("/v2/models/plain/infer", json={"inputs": [tensor]}).json(),
        site.http.post("/v2/models/plain/generate", json=X).json(),
        next(events(site.http.post("/v2/models/plain/generate_stream", json=X).iter_lines()))[1],
    ]
    assert {(each["model_name"], each["model_version"]) for each in replies} == {("other", "1")}
    for path in ("", "/ready", "/config", "/stats", "/versions/1", "/versions/1/ready"):
        assert site.http.get(f"/v2/models/plain{path}").status_code == 200
    with tritonclient.grpc.InferenceServerClient(site.grpc_address) as client:
        headers, x = (
            {"authorization": "Bearer user-key"},
            tritonclient.grpc.InferInput("X", [1], "FP32"),
        )
        x.set_data_from_numpy(np.ones(1, np.float32))
        assert client.is_model_ready("plain", headers=headers)
        for key in KEYS[:8]:
            reply = client.infer("m", [x], headers={**headers, "x-routing-key": key}).get_response()
            assert f"{reply.model_name}/{reply.model_version}" == site.ran("m", key)
        assert client.infer("plain", [x], headers=headers).get_response().model_name == "other"
    assert site.http.get("/v2/models/plain").json()["name"] == "plain"
    assert site.http.get("/v2/models/m").json()["versions"] == ["1", "2"]
    assert site.http.post(
        "/infer", json=site.http.get("/models/plain").json()["example"]
    ).is_success
    listed = {each["name"]: each for each in site.http.get("/models").json()["models"]}
    assert listed["pinned"]["targets"] == [{"model": "m", "version": "1", "weight": 1}]
    assert_error(site.infer("plian", X), 404, "not_found", 'did you mean "plain"')
    assert_error(site.infer("nowhere", X), 404, "not_found", "'missing'", 'alias "nowhere"')


def test_the_log_and_doctor_report_targets_that_differ_or_are_missing(site):
    differs = 'input "X" is FP32 [-1] in "other" version 1, but INT32 [-1, 1] in "sum" version 1'
    assert [line.endswith(differs) for line in messages(site, "signatures")] == [True]
    assert len(messages(site, 'version 2 of "other" is not loaded')) == 1
    doctor = subprocess.run([*COMMAND, "doctor"], env=site.env, capture_output=True, text=True)
    found = " ".join(doctor.stdout.split())
    assert f"alias unlike note its targets' signatures differ: {differs}" in found
    assert 'alias ahead note version 2 of "other" is not loaded' in found
    assert 'alias nowhere failed its target "missing" is not loaded' in found
    assert "alias plain passed" in found and doctor.returncode == 1


def test_a_request_that_names_a_version_gets_it(site):
    for name in ("m", "pinned"):
        assert {site.ran(name, key, version=2) for key in KEYS[:8]} == {"m/2"}
    late = site.http.post("/infer?model=pinned", json={"inputs": X, "version": 2})
    assert late.json()["version"] == "2"
    assert_error(site.infer("m", X, version=3), 404, "not_found", "versions are 1, 2")


def test_allowing_an_alias_does_not_open_its_target(site):
    guest = bearer("guest")
    assert site.infer("plain", X, guest).json()["model"] == "other"
    for name in ("other", "either", "eithre"):
        refusal = site.infer(name, X, guest)
        assert_error(refusal, 404, "not_found")
        assert "other" not in refusal.json()["error"].partition(";")[2]
        assert site.http.get(f"/v2/models/{name}", headers=guest).status_code == 404
    listed = site.http.get("/models", headers=guest).json()["models"]
    index = site.http.post("/v2/repository/index", headers=guest).json()
    assert [each["name"] for each in listed] == [each["name"] for each in index] == ["plain"]


def test_a_key_stays_on_its_target_and_moves_only_to_a_weight_that_grows(site):
    before = site.metric("version_requests_total", model="m", version="1", code="ok")
    first = [site.ran("m", key) for key in KEYS]
    assert [site.ran("m", key) for key in KEYS] == first and len(set(first)) == 2
    counted = before + 2 * first.count("m/1")
    wait_for(lambda: site.metric("version_requests_total", model="m", version="1") == counted)
    assert site.metric("version_duration_seconds_count", model="m", version="2")
    logged = {line["version"] for line in site.log_lines() if line.get("code") == "ok"}
    assert logged and logged <= {"1", "2"}
    site.change(aliases=ALIASES | {"m": split("m", 20, 80)})
    moves = Counter(zip(first, [site.ran("m", key) for key in KEYS], strict=True))
    assert moves["m/1", "m/2"] and moves["m/1", "m/1"] and not moves["m/2", "m/1"]


def step(site, sequence, **flags):
    reply = site.infer("sum", {"X": [1]}, parameters={"sequence_id": sequence, **flags})
    assert reply.status_code == 200, reply.text
    return reply.json()["version"], reply.json()["outputs"]["TOTAL"][0][0]


def test_a_sequence_stays_where_it_began(site, tritons, tmp_path):
    ids = range(1, 13)
    began = [step(site, n, sequence_start=True)[0] for n in ids]
    assert set(began) == {"1", "2"}
    only_new = {"sum": split("sum", 0, 1)}
    for total, aliases in ((2, only_new), (3, {})):
        site.change(aliases=aliases)
        assert [step(site, n) for n in ids] == [(version, total) for version in began]
    with Site(tmp_path, *tritons, aliases=only_new, workers=1) as another:
        assert [step(another, n) for n in ids] == [(version, 4) for version in began]
        assert {step(another, n, sequence_start=True) for n in ids} == {("2", 1)}
    site.change()


def test_a_target_that_is_absent_gets_nothing_and_loses_no_request(site, tritons):
    assert {site.ran("half-there") for _ in range(10)} == {"other/1"}
    large = fp32_request(np.ones(100_000))

    def call():
        return site.http.post("/v2/models/either/infer", **large)

    with callers(2, call) as results:
        wait_for(lambda: any(b'"spare"' in each.content[:200] for each in results))
        for triton in tritons:
            triton.request("POST", "/v2/repository/models/spare/unload").raise_for_status()
        wait_for_more(results, 30)
    assert not failures(results)


def test_a_target_that_has_only_ever_failed_loses_its_traffic(tmp_path):
    with Triton(tmp_path / "triton", {"good": models.puppet(), "bad": models.puppet()}) as triton:
        triton.control("bad").set("cut off")
        with Site(tmp_path / "gateway", triton, aliases={"m": ["good", "bad"]}) as site:
            wait_for(lambda: site.infer("m", X).status_code == 502)
            wait_for(lambda: all(site.infer("m", X).is_success for _ in range(40)))
            assert site.metric("version_health", model="bad", state="unverified") == 1
            triton.control("bad").clear("cut off")
            site.infer("bad", X).raise_for_status()
            wait_for(lambda: site.infer("m", X).json()["model"] == "bad")


def test_a_bad_canary_gets_nothing_and_takes_nothing_down(site):
    site.infer("m", X, version=2, parameters={"die": True})
    wait_for(lambda: all(site.metric("version_health", state="failed") for _ in range(10)))
    wait_for(
        lambda: site.infer("m", X, version=2, parameters=HANG, timeout_ms=200).status_code == 504
    )

    def states():
        assert site.status("ready") == site.status("triton") == 200
        return site.metric("version_health", model="m", version="2", state="healthy")

    wait_for(lambda: not states())
    wait_for(lambda: not any(site.http.get(CANARY_READY).is_success for _ in range(20)))
    assert {site.ran("m", key) for key in KEYS} == {"m/1"} and not states()
    assert site.http.get("/v2/models/m/ready").status_code == 200
    assert_error(site.infer("m", X, version=2), 503, "unavailable")
    site.change(aliases={})
    wait_for(lambda: site.status("ready") == site.status("triton") == 503)
    site.change()
    wait_for(lambda: site.status("ready") == site.status("triton") == 200)
