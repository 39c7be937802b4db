"""Loading on demand, on two real Tritons and through two workers."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health.faults import callers, failures, wait_for_more
from tests.loading.rig import CONTROL, Site, X, bearer, held, pipeline, replicas, together
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.servers import COMMAND, wait_for

pytestmark = pytest.mark.slow

TEN = [f"m{n}" for n in range(10)]
SOURCES = {
    **{name: models.puppet() for name in (*TEN[:5], "kept", "broken", "slow", "s1", "s2")},
    **{name: models.puppet("max_batch_size: 4 dynamic_batching {}") for name in TEN[5:]},
    "both": pipeline("s1", "s2"),
    "huge": pipeline("s1", "s2", "m0"),
    "sum": models.total(),
}
LOADING = {"on_demand": True, "max_models": 3, "max_overlap": 9}


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    with replicas(tmp_path_factory.mktemp("tritons"), SOURCES) as pair:
        yield pair


@pytest.fixture(scope="module")
def site(tritons, tmp_path_factory):
    settings = {
        "tenants": {"guest": {"models": ["m1"]}},
        "loading": LOADING,
        "aliases": {"nick": "m2", "risky": ["m2", "broken"]},
        "health": {"probe_interval_ms": 200},
    }
    with Site(tmp_path_factory.mktemp("gateway"), *tritons, **settings) as server:
        yield server


def loads(site, **wanted):
    return len(site.events("load", **wanted))


def test_it_is_ready_with_nothing_loaded_and_looking_loads_nothing(site, tritons):
    listed = {each["name"]: each["loaded"] for each in site.http.get("/models").json()["models"]}
    assert listed == dict.fromkeys([*SOURCES, "nick", "risky"], False)
    for path in ("/v2/models/m0/ready", "/v2/models/nick/ready", "/health/deep?model=m0"):
        assert site.http.get(path).status_code == 200
    assert site.status("deep") == site.http.get("/v1/models/m0").status_code == 200
    assert_error(site.infer("m00", X), 404, "not_found", 'did you mean "m0"')
    assert_error(site.infer("../models/m0", X), 404, "not_found")
    assert_error(site.infer("m0", X, version="new"), 404, "not_found")
    guest = bearer("guest")
    assert_error(site.infer("m0", X, guest), 404, "not_found")
    assert_error(site.http.get("/v2/models/m0/config", headers=guest), 404, "not_found")
    assert [m["name"] for m in site.http.get("/models", headers=guest).json()["models"]] == ["m1"]
    doctor = subprocess.run([*COMMAND, "doctor"], env=site.env, capture_output=True, text=True)
    assert doctor.returncode == 0 and "18 models can be loaded" in doctor.stdout, doctor.stdout
    assert not loads(site) and not any(map(held, tritons))


def test_requests_share_one_load_that_outlasts_them(site, tritons):
    for triton in tritons:
        triton.control("slow").set("wait")
    path = "/infer?model=slow"
    replies = together(lambda _: site.http.post(path, json={"timeout_ms": 300}), range(8))
    for reply in replies:
        assert_error(reply, 504, "deadline_exceeded", "load")
    assert site.ran("nick") == "m2/1"  # neither a loaded model nor another load waits for it
    for triton in tritons:
        triton.control("slow").clear("wait")
    wait_for(lambda: loads(site, model="slow"))
    assert {site.ran("slow") for _ in range(10)} == {"slow/1"}
    assert set(together(site.ran, ["m5"] * 8)) == {"m5/1"}
    assert site.http.get("/v2/models/m1").json()["inputs"][0]["name"] == "X"
    for name in ("slow", "m5", "m1"):
        assert site.metric("model_loads_total", model=name) == 1
        assert sum(len(triton.control(name).pids()) for triton in tritons) == 1


def test_a_failed_load_gives_its_reason_and_is_tried_again_later(site, tritons):
    for triton in tritons:
        triton.control("broken").set("broken")
    assert {site.ran("risky") for _ in range(20)} == {"m2/1"}
    tries, began = loads(site, model="broken"), time.monotonic()
    for _ in range(10):
        reply = site.infer("broken", X)
        assert_error(reply, 503, "unavailable", "the weights are missing")
    assert "model.py" not in reply.text and reply.headers["retry-after"]
    assert loads(site, model="broken") - tries <= time.monotonic() - began + 2
    assert site.status("ready") == 200
    for triton in tritons:
        triton.control("broken").clear("broken")
    wait_for(lambda: site.infer("broken", X).is_success)


@pytest.mark.parametrize("count", [2, 1])
def test_five_callers_among_ten_models_see_no_error(site, tritons, count):
    site.change(triton=[each.address for each in tritons[:count]])
    wait_for(lambda: all(site.metric("replica_up") == count for _ in range(10)))
    pick, before = random.Random(count).choice, loads(site)

    def most_loaded():
        return max(len(held(each, "READY", "LOADING")) for each in tritons)

    with callers(1, most_loaded) as seen, callers(5, lambda: site.infer(pick(TEN), X)) as results:
        wait_for(lambda: loads(site) > before + 12)
    assert not failures(results) and max(seen) == 3
    assert not [line for line in site.log_lines() if line["message"].startswith("not ready")]


@pytest.fixture
def one(site, tritons):
    """The Triton that the gateway is left with."""
    settings = {"triton": [tritons[0].address], "models": {"kept": {"keep_loaded": True}}}
    tritons[0].change = lambda **loading: site.change(**settings, loading=LOADING | loading)
    tritons[0].change()
    wait_for(lambda: all(site.metric("replica_up") == 1 for _ in range(10)))
    return tritons[0]


def test_the_least_recently_used_model_without_work_makes_room(site, one):
    for name in ("m0", "m1", "m2", "m0", "m3"):
        site.ran(name)
    assert held(one) == {"m0", "m2", "m3"}
    one.control("m2").set("hang")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(site.infer, "m2", X, id="held")
        wait_for(lambda: site.metric("inflight_requests", model="m2"))
        site.infer("sum", {"X": [1]}, parameters={"sequence_id": 5, "sequence_start": True})
        for name in ("m0", "m1"):
            site.ran(name)
        assert held(one) == {"m2", "sum", "m1"}
        one.control("m2").clear("hang")
        assert running.result().is_success
    last = site.infer("sum", {"X": [1]}, parameters={"sequence_id": 5, "sequence_end": True})
    assert last.json()["outputs"]["TOTAL"] == [[2]]


def test_the_steps_of_a_loaded_ensemble_stay(site, one):
    one.change(max_models=4)
    site.ran("both")
    wait_for(lambda: len(held(one)) == 4)
    for name in ("m0", "both", "m1", "both", "m2"):
        site.ran(name)
    assert held(one) == {"both", "s1", "s2", "m2"} and loads(site, model="both") == 1
    one.change()
    assert_error(site.infer("huge", X), 503, "unavailable", "4 models", "max_models is 3")
    wait_for(lambda: len(held(one)) <= 3)


def test_an_ensemble_that_waits_for_room_does_not_hold_up_other_loads(site, one):
    site.ran("both")
    site.infer("sum", {"X": [1]}, parameters={"sequence_id": 6, "sequence_start": True})
    assert "both" not in held(one)
    with ThreadPoolExecutor() as pool:
        assert_error(site.infer("both", X, timeout_ms=200), 504, "deadline_exceeded", "load")
        waiting = pool.submit(site.ran, "both")
        assert site.ran("m4") == "m4/1" and not waiting.done()
        site.infer("sum", {"X": [1]}, parameters={"sequence_id": 6, "sequence_end": True})
        assert waiting.result() == "both/1"


def test_a_target_whose_load_hangs_gives_its_callers_to_the_others(site, one):
    aliases, own = {"canary": ["m0", "m3"]}, {"m3": {"hung_after_ms": 200}}
    site.change(triton=[one.address], aliases=aliases, models=own)
    site.ran("m0")
    assert "m3" not in held(one)
    one.control("m3").set("wait")
    try:
        wait_for(lambda: all(site.infer("canary", X, timeout_ms=300).is_success for _ in range(30)))
    finally:
        one.control("m3").clear("wait")
    wait_for(lambda: site.ran("canary") == "m3/1")


def test_a_supervised_triton_makes_room_for_an_ensembles_steps_before_its_first_load(tmp_path):
    sources = {name: SOURCES[name] for name in ("m0", "m1", "s1", "s2", "both")}
    repository = models.write_repository(tmp_path, sources | {"outer": pipeline("both")})
    arguments = ("serve", "--model-repository", repository, "--", *CONTROL[1:])
    with Site(tmp_path, arguments=arguments, loading=LOADING) as site:
        together(site.ran, ["m0", "m1"])
        assert_error(site.infer("outer", X), 503, "unavailable", "4 models")
        site.ran("both")
        order = [line["event"] for line in site.log_lines() if line.get("why")]
        assert order == ["load", "load", "unload", "unload", "load"]


def test_with_no_overlap_a_load_waits_until_the_unload_has_ended(site, one):
    one.change(max_models=1, max_overlap=0)
    wait_for(lambda: len(held(one, "READY", "UNLOADING")) <= 1)
    with callers(1, lambda: len(held(one, "READY", "LOADING", "UNLOADING"))) as seen:
        for name in ("m3", "m4"):
            site.ran(name)
    assert max(seen) == 1


def test_idle_models_leave_though_they_are_probed_and_kept_ones_stay(site, one):
    for name in ("kept", "m0", "m1", "m2"):
        site.ran(name)
    assert held(one) == {"kept", "m1", "m2"}
    probes = one.control("m2").lines().count("probe")
    wait_for(lambda: one.control("m2").lines().count("probe") > probes + 2)
    one.change(idle_ms=1000)
    wait_for(lambda: held(one) == {"kept"})
    assert site.metric("model_unloads_total", model="m2", reason="idle") == 1
    one.change(max_models=1)
    assert_error(site.infer("m0", X), 503, "unavailable", "kept models fill the room")


def test_a_load_moves_on_if_its_replica_is_lost_while_it_makes_room(site, tritons):
    site.change(loading=LOADING | {"max_models": 1, "max_overlap": 0})
    wait_for(lambda: all(site.metric("replica_up") == 2 for _ in range(10)))
    for name in ("m0", "m1"):
        site.ran(name)
    wait_for(lambda: all(len(held(t)) == 1 and not held(t, "UNLOADING") for t in tritons))
    with ThreadPoolExecutor(1) as pool:
        ran = pool.submit(site.ran, "m2")
        chosen = wait_for(lambda: [each for each in tritons if held(each, "UNLOADING")])[0]
        chosen.stop()
        try:
            assert ran.result() == "m2/1"
        finally:
            chosen.start()


def test_a_model_whose_replica_is_lost_is_loaded_on_another(site, tritons):
    site.change()
    wait_for(lambda: all(site.metric("replica_up") == 2 for _ in range(10)))
    site.ran("slow")
    holder = next(each for each in tritons if "slow" in held(each))
    with callers(3, lambda: site.infer("slow", X)) as results:
        wait_for_more(results, 5)
        holder.stop()
        wait_for_more(results, 20)
    assert not failures(results)
