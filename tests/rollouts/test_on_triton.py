"""Rollouts from start to end, on a real Triton."""

import json
import subprocess

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput

from tests.loading.rig import ALL_VERSIONS, XY, bearer, together
from tests.rollouts.rig import CANDIDATE, ZERO, RollingSite, has_ended, rollout, triton_with
from tests.support import repository as models
from tests.support.client import fp32_request
from tests.support.servers import COMMAND, Gateway, wait_for

pytestmark = pytest.mark.slow

STATEFUL = models.ModelSource(
    "versioned",
    models.tensor("input", "X", "FP32", [-1])
    + models.tensor("output", "OUT", "FP32", [2])
    + "max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000 oldest {"
    + " max_candidate_sequences: 64 } }"
    + ALL_VERSIONS,
)
OTHER = models.ModelSource("candidate", XY + "max_batch_size: 2")
ENDLESS = 10**9
PATH = "/v2/models/price/infer"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    with triton_with(folder, price=CANDIDATE, other=OTHER, stateful=STATEFUL) as server:
        yield server


@pytest.fixture(scope="module")
def site(tmp_path_factory, triton):
    folder = tmp_path_factory.mktemp("site")
    tenants = {"guest": {"models": ["shop"]}}
    with RollingSite(folder, triton, store="store", tenants=tenants) as server:
        yield server


@pytest.fixture
def price(triton):
    control = triton.control("price")
    yield control
    for flag in ("hang", "flaky", "wrong", "slow"):
        control.clear(f"{flag}-2")


def test_a_good_version_goes_through_its_stages_to_done(site):
    site.begin()
    standing, _ = site.send_until(has_ended)
    assert (standing["state"], standing["weight"], standing["reason"]) == ("done", 100, None)
    assert standing["compared"] >= 10 and standing["agreement"] == 1
    assert min(standing[side]["p50_ms"] for side in ("from", "to")) > 0
    wait_for(lambda: {site.version() for _ in range(10)} == {2})
    assert site.version(version=1) == 1
    assert site.metric("rollout_state", name="price", state="done") == 1
    assert site.metric("rollout_state", name="price") == 1

    def said():
        return [each["message"] for each in site.report()["events"] if each["kind"] == "rollout"]

    assert wait_for(lambda: len(said()) >= 4 and said()) == [
        'rollout "price" is done',
        'rollout "price" sends 100% of its callers to the new version',
        'rollout "price" sends 50% of its callers to the new version',
        'rollout "price" is shadowing',
    ]


def test_shadows_reach_no_caller_and_are_charged_to_nobody(site, price):
    site.begin(step_requests=ENDLESS)
    before = site.metric("tenant_items_total"), site.metric("requests_total")
    shadows = len(price.lines("journal-2"))
    standing, versions = site.send_until(lambda standing: standing["compared"] >= 20)
    assert set(versions) == {1} and standing["state"] == "shadowing"
    assert len(price.lines("journal-2")) >= shadows + 20
    after = site.metric("tenant_items_total"), site.metric("requests_total")
    assert after == tuple(each + len(versions) for each in before)
    assert 'tenant=""' not in site.scrape()
    assert site.http.get("/v2/models/price/ready").is_success and site.version(version=2) == 2


def test_large_tensors_are_compared_over_http_and_grpc(site):
    site.begin(step_requests=ENDLESS)
    x = np.random.default_rng(0).random((1, 200_000), np.float32)
    tensor = InferInput("X", x.shape, "FP32")
    tensor.set_data_from_numpy(x)
    key = {"authorization": bearer("user")["Authorization"]}
    with InferenceServerClient(site.grpc_address) as client:
        for send in (
            lambda: np.array_equal(client.infer("price", [tensor], headers=key).as_numpy("Y"), x),
            lambda: x.tobytes() in site.http.post(PATH, **fp32_request(x)).content,
        ):
            wanted = site.standing()["compared"] + 3
            standing, right = site.send_until(lambda s, n=wanted: s["compared"] >= n, send=send)
            assert all(right) and standing["agreement"] == 1


def test_doctor_examines_rollouts(tmp_path, triton):
    missing = {"to": {"model": "price", "version": 3}}
    rollouts = {"good": rollout(), "early": rollout(**missing), "kept": rollout("stateful")}
    doctor = Gateway(tmp_path, triton, arguments=["doctor"], store="store", rollouts=rollouts)
    doctor.launch().process.wait(120)
    said = " ".join(doctor.log().split())
    assert 'from model "price" version 1 to model "price" version 2' in said
    assert 'version 3 of "price" is not loaded' in said
    assert "it is not shadowed, as the model keeps state" in said
    assert not (tmp_path / "store").exists()


def test_one_wrong_row_of_a_split_batch_rolls_it_back(site, price):
    price.set("wrong-2")
    site.begin(compare={"cosine": 0.99})
    rows = {"X": [[1.0, 0.0]] * 5}

    def send():
        return site.infer("price", rows, {"X-Split-Batch": "true"}).json()["outputs"]["Y"]

    standing, answers = site.send_until(has_ended, send=send)
    assert all(each == rows["X"] for each in answers)
    assert (standing["state"], standing["cause"]) == ("rolled_back", "disagreement")
    assert 'output "Y" has a cosine below 0.99 in row' in standing["reason"]
    assert standing["disagreeing_requests"] == [], "none of them was captured"
    assert site.metric("rollout_compared_total", name="price", result="disagreed") > 0
    assert site.metric("rollout_rolled_back", name="price", cause="disagreement") == 1
    assert 'rollout "price" was rolled back' in [each["what"] for each in site.report()["problems"]]


def test_the_requests_that_it_names_were_captured(site, price):
    price.set("wrong-2")
    capture = {"capture": {"dir": "captured"}, "models": {"price": {"capture": 0.5}}}
    site.begin(settings=capture, require={"agreement": 0.5}, step_requests=ENDLESS)
    ids = site.send_until(has_ended)[0]["disagreeing_requests"]
    command = [*COMMAND, "requests", "--dir", site.folder / "captured"]

    def captured():
        lines = subprocess.run(command, capture_output=True).stdout.splitlines()
        return {json.loads(line)["id"] for line in lines}

    assert ids and wait_for(lambda: captured() >= set(ids))
    wait_for(lambda: any(ids[-1] in (each["detail"] or "") for each in site.report()["events"]))
    assert site.standing(tenant="user")["disagreeing_requests"] is None


def test_one_that_fails_half_of_its_requests_is_out_within_20(site, price):
    price.set("flaky-2")
    site.begin(shadow=0, steps=[25, 100], step_requests=200)
    standing, versions = site.send_until(has_ended)
    assert (standing["state"], standing["cause"]) == ("rolled_back", "errors")
    assert 0 < len(versions) - versions.count(1) <= 20
    assert {site.version() for _ in range(20)} == {1}


def test_bad_callers_roll_nothing_back(site):
    site.begin(step_requests=20)
    bad = [{"X": [[-1.0]]}, {"X": "text"}, {"Z": [[1.0]]}]

    def send():
        assert [site.infer("price", each).status_code for each in bad] == [502, 400, 400]
        return site.version()

    standing, _ = site.send_until(has_ended, send=send)
    assert standing["state"] == "done" and standing["to"]["errors"] > 0


def test_a_slow_version_is_rolled_back(site, price):
    price.set("slow-2")
    site.begin(step_ms=10_000, require={})
    standing, _ = site.send_until(has_ended)
    assert (standing["state"], standing["cause"]) == ("rolled_back", "latency")
    assert standing["to"]["p50_ms"] >= 30


def test_a_routing_key_moves_only_towards_the_new_version(site):
    keys, on_new = [f"user-{n}" for n in range(30)], []
    for steps in ([25, 100], [75, 100]):
        site.begin(shadow=0, steps=steps, step_requests=ENDLESS)
        on_new.append({key for key in keys if site.version(key=key) == 2})
    assert set() < on_new[0] < on_new[1] < set(keys)


def test_another_model_gets_no_caller_before_its_step(site, triton):
    """Not even one that names the version which that model has."""
    sides = {"from": "price", "to": {"model": "other", "version": 1}}
    site.begin("shop", {"aliases": {"outer": "shop"}}, step_requests=ENDLESS, **sides)
    guest, rows = bearer("guest"), {"X": [[0.0]] * 3}

    def send():
        replies = site.infer("shop", ZERO, guest, version=1), site.infer("outer", ZERO)
        return {reply.json()["model"] for reply in replies}

    _, served = site.send_until(lambda standing: standing["compared"] >= 3, "shop", send)
    assert set().union(*served) == {"price"}
    assert site.infer("other", ZERO, guest).status_code == 404
    (seen,) = site.report("guest")["rollouts"]
    assert (seen["state"], seen["compared"], seen["reason"]) == ("shadowing", None, None)
    assert (seen["to"]["model"], seen["to"]["requests"], seen["from"]["p50_ms"]) == (None,) * 3

    def too_many_rows():
        return site.infer("shop", rows).status_code

    standing, statuses = site.send_until(has_ended, "shop", too_many_rows)
    assert standing["cause"] == "errors" and set(statuses) == {200}
    assert site.standing("shop", "guest")["reason"] == "the new version fails more often"


def test_a_sequence_is_not_shadowed_and_ends_where_it_began(site):
    def step(number, **more):
        reply = site.infer("stateful", ZERO, parameters={"sequence_id": number, **more})
        return reply.is_success and reply.json()["outputs"]["OUT"][0]

    site.begin("stateful", model="stateful", step_requests=ENDLESS)
    standing = wait_for(lambda: (now := site.standing("stateful"))["weight"] == 50 and now)
    assert standing["why_not_shadowed"] == "the model keeps state"
    began = {number: step(number, sequence_start=True)[0] for number in range(1, 21)}
    on_old, on_new = ([n for n in began if began[n] == version] for version in (1, 2))

    def send():
        return step(on_old[0]), step(on_new[0], fail=True)

    assert site.send_until(has_ended, "stateful", send)[0]["state"] == "rolled_back"
    assert step(on_new[1]) == [2, 2]
    assert {step(number, sequence_start=True)[0] for number in range(21, 31)} == {1}


def test_a_plain_alias_shows_the_target_that_fails(site, price):
    targets = [{"model": "price", "version": version} for version in (1, 2)]
    site.change(aliases={"canary": targets})
    price.set("flaky-2")
    versions = [site.version("canary") for _ in range(60)]

    def counted():
        (alias,) = site.report()["aliases"]
        return alias["requests"] == 60 and alias

    alias = wait_for(counted)
    old, new = alias["targets"]
    assert (alias["state"], old["state"], new["state"]) == ("degraded", "healthy", "degraded")
    assert (old["errors"], new["errors"]) == (0, versions.count(0))
    assert old["p50_ms"] > 0 < new["p99_ms"]
    assert site.report()["state"] == "degraded"


def test_the_verdict_holds_over_gateways_restarts_and_a_lost_store(tmp_path, triton, price):
    volume = tmp_path / "volume"
    settings = {"store": str(volume / "store"), "workers": 1}
    settings["rollouts"] = {"price": rollout(shadow=0, steps=[50, 100], step_requests=ENDLESS)}
    pair = [RollingSite(tmp_path / name, triton, **settings) for name in "ab"]
    try:
        first, second = together(RollingSite.start, pair)
        sent = [each.version() for each in pair for _ in range(10)]
        wait_for(lambda: _counted(second) == 20)
        first.coordinator().kill()
        wait_for(lambda: "a new coordinator has taken over" in first.log())
        sent += [first.version() for _ in range(10)]
        wait_for(lambda: _counted(first) == _counted(second) == 30)
        assert second.standing()["to"]["requests"] == sent.count(2)

        second.stop()
        volume.rename(tmp_path / "lost")
        volume.write_text("no folder")
        price.set("flaky-2")
        assert first.send_until(has_ended)[0]["state"] == "rolled_back"
        price.clear("flaky-2")
        second.start()
        assert "has not been read" in second.standing()["reason"]
        assert {each.version() for each in pair for _ in range(10)} == {1}

        volume.unlink()  # it comes back empty
        wait_for(lambda: second.standing()["state"] == "rolled_back")
        first.stop()
        second.stop()
        assert second.start().standing()["cause"] == "errors"
    finally:
        for each in pair:
            each.__exit__()


def _counted(site):
    standing = site.standing()
    return standing["from"]["requests"] + standing["to"]["requests"]


def test_a_hung_version_is_rolled_back_and_harms_nobody(site, price):
    """Its calls would otherwise keep both places of max_inflight."""
    health = {"hung_after_ms": 1000, "restart_after_ms": 1, "probe_interval_ms": 200}
    settings = {"health": health, "models": {"price": {"max_inflight": 2}}}
    site.begin(settings=settings, step_requests=ENDLESS)
    price.set("hang-2")
    standing, versions = site.send_until(has_ended)
    assert standing["state"] == "rolled_back" and set(versions) == {1}
    wait_for(lambda: site.standing()["to"]["state"] == "hung")
    assert set(together(lambda _: site.version(), range(8))) == {1}
    assert site.status("ready") == site.status("live") == 200
    assert site.http.get("/health/triton").status_code == 200
