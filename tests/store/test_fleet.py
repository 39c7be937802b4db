"""Gateways that share a store, on real Tritons. `make check-redis` runs the same on Redis."""

import contextlib
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from tests.health.faults import callers, failures, wait_for_more
from tests.loading.rig import CONTROL, Site, X, held, pipeline, together
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.servers import Triton, wait_for
from tests.support.stores import PASSWORD, new_store

pytestmark = pytest.mark.slow

NAMES = [f"m{n}" for n in range(6)]
SOURCES = {name: models.puppet() for name in (*NAMES, "step")}
SOURCES |= {"sum": models.total(), "outer": pipeline("step")}
FORMAT_1 = Path(__file__).parents[1] / "compatibility/stored/store-1/loads.json"


@contextlib.contextmanager
def running(*servers):
    try:
        yield together(lambda each: each.start(), servers)
    finally:
        together(lambda each: each.__exit__(), [each for each in servers if each.process])


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):  # a frozen coordinator is replaced
            process.resume()


def restart(*servers):
    together(lambda each: each.stop(), servers)
    together(lambda each: each.start(), servers)


def wait_until_store_is(sites, down):
    wait_for(lambda: all(each.metric("store_down") == down for each in sites))


def results_of(reply):
    assert reply.status_code == 200, reply.text
    return [row["result"] for row in reply.json()["replicas"]]


class TestAdmins:
    """`a` and `b` share a Triton. `c` has its own, as a sidecar does."""

    @pytest.fixture(scope="class")
    @staticmethod
    def rig(tmp_path_factory):
        folder = tmp_path_factory.mktemp("admins")
        first = "--load-model=m1", "--load-model=m5"
        tritons = [Triton(folder / name, SOURCES, *CONTROL, *first) for name in ("shared", "own")]
        with new_store(folder) as store, running(*tritons) as (shared, own):
            store.put("loads", FORMAT_1.read_bytes())
            sites = [
                Site(folder / name, triton, store=store.setting, workers=1)
                for name, triton in zip("abc", (shared, shared, own), strict=True)
            ]
            with running(*sites):
                yield store, tritons, sites

    @staticmethod
    def wait_until_held(tritons, *names):
        wait_for(lambda: all(held(each) == {"m5", *names} for each in tritons))

    def test_a_store_of_format_1_opens(self, rig):
        self.wait_until_held(rig[1], "m0")

    def test_the_last_word_holds_through_restarts(self, rig):
        _, tritons, (a, b, c) = rig
        assert results_of(a.control("load", "m2")) == ["loaded"]
        assert b.ran("m2") == "m2/1"
        self.wait_until_held(tritons, "m0", "m2")
        assert results_of(b.control("unload", "m2")) == ["unloaded"]
        assert_error(a.infer("m2", X), 404, "not_found")
        assert results_of(c.control("load", "m3")) == ["loaded"]
        self.wait_until_held(tritons, "m0", "m3")
        restart(*tritons)
        self.wait_until_held(tritons, "m0", "m3")
        together(lambda each: each.stop(), (a, b, c))
        restart(*tritons)
        together(Site.start, (a, b, c))
        self.wait_until_held(tritons, "m0", "m3")
        assert [len(each.control("m2").pids()) for each in tritons] == [1, 1]

    def test_an_unload_waits_for_the_requests_that_another_gateway_has_accepted(self, rig):
        _, tritons, (a, b, _) = rig
        b.change(models={"m3": {"max_inflight": 1}})
        tritons[0].control("m3").set("hang")
        with ThreadPoolExecutor() as pool:
            accepted = [pool.submit(b.infer, "m3", X) for _ in range(3)]
            wait_for(lambda: b.metric("queued_requests", model="m3") >= 2)
            assert results_of(a.control("unload", "m3")) == ["unloading"]
            assert "m3" in held(tritons[0])
            tritons[0].control("m3").clear("hang")
            assert [each.result().status_code for each in accepted] == [200] * 3
        self.wait_until_held(tritons, "m0")
        assert a.status("ready") == b.status("ready") == 200

    def test_a_word_given_while_the_store_is_away_holds_once_it_is_back(self, rig):
        store, tritons, sites = rig
        with store.away():
            wait_until_store_is(sites, down=1)
            assert [each.ran("m5") for each in sites] == ["m5/1"] * 3
            assert "the store is away" in sites[0].http.get("/status").json()["problems"][0]["what"]
            assert sites[0].control("unload", "m0").json()["store"] == "away"
            assert sites[2].control("load", "m4").json()["store"] == "away"
        self.wait_until_held(tritons, "m4")
        wait_until_store_is(sites, down=0)
        assert all("store is away" in s.log() and PASSWORD not in s.log() for s in sites)

    def test_the_gateways_fill_a_store_that_has_lost_its_data(self, rig):
        store = rig[0]
        before = json.loads(store.get("loads"))
        store.empty()

        def filled():
            with contextlib.suppress(FileNotFoundError, ValueError):
                return json.loads(store.get("loads")) == before

        assert "m4" in before["data"] and wait_for(filled)

    def test_a_new_version_and_a_renewal_reach_the_other_gateways_triton(self, rig):
        _, tritons, (a, _, c) = rig
        for triton in tritons:
            models.write_model(triton.repository, "m4", SOURCES["m4"], 2)
        a.control("load", "m4")
        wait_for(lambda: c.infer("m4", X).json().get("version") == "2")
        pid = c.infer("m4", X).json()["outputs"]["PID"]
        with stopped(c.coordinator()):  # so that it finds only the load in the store
            assert results_of(a.control("unload", "m4")) == ["unloaded"]
            assert results_of(a.control("load", "m4")) == ["loaded"]
        wait_for(lambda: c.infer("m4", X).json().get("outputs", {}).get("PID", pid) != pid)

    def test_an_unload_takes_the_dependents_everywhere(self, rig):
        _, tritons, (a, _, _) = rig
        a.control("load", "outer")
        self.wait_until_held(tritons, "m4", "outer", "step")
        a.control("unload", "outer", json={"parameters": {"unload_dependents": True}})
        self.wait_until_held(tritons, "m4")


def test_a_supervised_triton_starts_without_what_is_unloaded_or_the_stores_password(tmp_path):
    sources = {name: SOURCES[name] for name in ("m0", "m1")} | {"outer": pipeline("m1")}
    repository = models.write_repository(tmp_path, sources)
    models.Control(repository, "m1").set("broken")
    arguments = ("serve", "--model-repository", repository, "--", *CONTROL[1:])
    with new_store(tmp_path) as store:
        store.put("loads", FORMAT_1.read_bytes())
        env = {"GATEWAY_STORE": store.setting}
        with Site(tmp_path, arguments=arguments, env=env, workers=1) as site:
            (pid,) = site.infer("m0", X).json()["outputs"]["PID"]
            assert not models.Control(repository, "m1").pids()
            assert "GATEWAY_STORE" not in psutil.Process(pid).environ()


class TestOnDemand:
    @pytest.fixture
    @staticmethod
    def rig(tmp_path):
        """New for each test, since a gateway remembers for a minute who has used a model."""
        settings = {
            "loading": {"on_demand": True, "max_models": 3, "max_overlap": 9},
            "health": {"probe_interval_ms": 200},
        }
        with new_store(tmp_path) as store, Triton(tmp_path, SOURCES, *CONTROL) as triton:
            sites = [
                Site(tmp_path / name, triton, store=store.setting, workers=workers, **settings)
                for name, workers in (("a", 1), ("b", 2))
            ]
            with running(*sites):
                yield store, triton, sites

    @staticmethod
    def load_through_both(a, b, *names):
        """Otherwise the other would count each load as a use, whenever it came to notice it."""
        for name in names:
            a.ran(name)
            b.ran(name)

    def test_requests_to_both_share_one_load(self, rig):
        _, triton, sites = rig
        assert together(lambda each: each.ran("m0"), sites * 3) == ["m0/1"] * 6
        assert len(triton.control("m0").pids()) == 1

    def test_max_models_holds_and_no_request_fails_while_they_compete(self, rig):
        _, triton, (a, b) = rig
        pick = random.Random(1).choice

        def loads():
            return len(a.events("load") + b.events("load"))

        together(lambda each: each[0].ran(each[1]), [(a, "m0"), (b, "m1")])
        before = loads()
        with (
            callers(1, lambda: len(held(triton, "READY", "LOADING"))) as seen,
            callers(2, lambda: a.infer("m0", X)) as first,
            callers(2, lambda: b.infer("m1", X)) as second,
            callers(1, lambda: a.infer(pick(NAMES[2:4]), X), pause=0.8) as third,
            callers(1, lambda: b.infer(pick(NAMES[4:]), X), pause=0.8) as fourth,
        ):
            wait_for(lambda: loads() > before + 5 and third and fourth)
        assert not failures(first + second + third + fourth) and max(seen) == 3

    @pytest.mark.parametrize("user", [0, 1], ids=["this gateway", "the other"])
    def test_a_model_stays_for_half_a_second_between_two_requests(self, rig, user):
        _, triton, sites = rig
        self.load_through_both(*sites, *(loaded := NAMES[:3]))
        probes = triton.control("m2").lines().count("probe")
        wait_for(lambda: triton.control("m2").lines().count("probe") > probes + 8)
        began = datetime.now(UTC)
        for name in loaded:
            sites[user].ran(name)
        sites[0].ran("m3")
        (unload,) = sites[0].events("unload")
        assert datetime.fromisoformat(unload["time"]) - began >= timedelta(seconds=0.5)

    def test_the_least_recently_used_over_both_leaves_though_both_probe(self, rig):
        _, triton, (a, b) = rig
        self.load_through_both(a, b, "m2", "m3", "m4")
        for site, name in ((b, "m2"), (a, "m3"), (b, "m4"), (b, "m2")):
            site.ran(name)
        assert held(triton) == {"m2", "m3", "m4"}
        probes = triton.control("m3").lines().count("probe")
        wait_for(lambda: triton.control("m3").lines().count("probe") > probes + 8)
        a.ran("m4")
        a.ran("m5")
        assert held(triton) == {"m2", "m4", "m5"}

    def test_a_long_request_and_an_open_sequence_of_the_other_gateway_stay(self, rig):
        _, triton, (a, b) = rig
        b.ran("m2")
        triton.control("m2").set("hang")
        with ThreadPoolExecutor() as pool:
            long = pool.submit(b.infer, "m2", X)
            wait_for(lambda: b.metric("inflight_requests", model="m2"))
            b.infer("sum", {"X": [1]}, parameters={"sequence_id": 5, "sequence_start": True})
            for name in ("m0", "m1", "m3"):
                a.ran(name)
            assert held(triton) == {"m2", "sum", "m3"}
            triton.control("m2").clear("hang")
            assert long.result().is_success
        last = b.infer("sum", {"X": [1]}, parameters={"sequence_id": 5, "sequence_end": True})
        assert last.json()["outputs"]["TOTAL"] == [[2]]
        for name in ("m0", "m1", "m3"):
            a.ran(name)
        assert "sum" not in held(triton), "the other gateway's probes are no open sequence"

    def test_a_model_that_a_client_calls_on_tritons_own_port_stays(self, rig):
        _, triton, (a, b) = rig
        self.load_through_both(a, b, "m0", "m1", "m3")
        body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
        for _ in range(10):  # more than the probes that may be under way
            assert triton.request("POST", "/v2/models/m0/infer", json=body).is_success
        for name in ("m1", "m3", "m4"):
            a.ran(name)
        assert held(triton) == {"m0", "m3", "m4"}

    def test_while_the_store_is_away_what_the_other_may_use_stays(self, rig):
        store, triton, (a, b) = rig
        for site, name in ((a, "m0"), (b, "m3"), (a, "m4")):
            site.ran(name)
        with callers(1, lambda: b.infer("m3", X)) as results, store.away():
            wait_until_store_is((a, b), down=1)
            assert_error(a.infer("m5", X), 503, "unavailable", "the store is away")
            assert held(triton) == {"m0", "m3", "m4"} and a.ran("m4") == "m4/1"
            wait_for_more(results, 3)
        assert not failures(results)
        wait_until_store_is((a, b), down=0)
        assert a.ran("m5") == "m5/1"

    def test_a_sequence_outlasts_the_gateway_that_began_it(self, rig):
        _, triton, (a, b) = rig
        for name in ("m1", "m5"):
            a.ran(name)
        b.infer("sum", {"X": [1]}, parameters={"sequence_id": 6, "sequence_start": True})
        a.ran("m0")
        b.stop()
        for name in ("m2", "m3", "m4"):
            a.ran(name)
        last = a.infer("sum", {"X": [1]}, parameters={"sequence_id": 6, "sequence_end": True})
        loaded = held(triton)
        assert last.json()["outputs"]["TOTAL"] == [[2]]
        # Its last probes may look like another client's calls, and so decide which third one stays.
        assert len(loaded) == 3 and {"sum", "m4"} < loaded

    def test_a_gateway_that_is_killed_holds_nothing(self, rig):
        store, triton, (a, b) = rig
        together(b.ran, loaded := NAMES[3:])
        assert held(triton) == set(loaded)
        with callers(3, lambda: b.infer(random.choice(loaded), X), pause=0) as results:
            wait_for_more(results, 10)
        for process in b.family():
            process.send_signal(signal.SIGKILL)
        assert a.ran("m1") == "m1/1"
        with store.away():  # alone, it knows what is safe
            wait_until_store_is([a], down=1)
            assert a.ran("m2") == "m2/1"
