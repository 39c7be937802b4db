"""With loading on demand, a model that is in use stays, whoever uses it."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.health.faults import callers, failures, wait_for_more
from tests.loading.rig import CONTROL, XY, Site, X, bearer, held, pipeline
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.grpc_calls import Port, request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow


def delegate(to):
    calls = f'parameters {{ key: "calls" value {{ string_value: "{to}" }} }}'
    return models.ModelSource("delegate", XY + calls, instances=2)


def stateful(idle_seconds):
    total = models.total()
    config = total.config.replace("60000000", str(idle_seconds * 10**6))
    return dataclasses.replace(total, config=config)


SOURCES = {
    **{name: models.puppet() for name in ("a", "b", "c", "d", "inner")},
    "outer": delegate("inner"),
    "ping": delegate("pong"),
    "pong": delegate("ping"),
    "whole": pipeline("inner"),
    "sum": stateful(600),
    "brief": stateful(4),
}
LOADING = {"on_demand": True, "max_overlap": 9}
QUICK = {"probe_interval_ms": 200}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES, *CONTROL) as server:
        yield server


@pytest.fixture(scope="module")
def running(triton, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("gateway"), triton, loading=LOADING, health=QUICK) as server:
        yield server


@pytest.fixture
def site(running, triton):
    """With nothing loaded."""
    running.limit = lambda **limits: running.change(loading=LOADING | limits)
    running.limit()
    for name in held(triton):
        running.control("unload", name).raise_for_status()
    return running


def step(site, name, sequence, **flags):
    parameters = {"sequence_id": sequence} | {f"sequence_{k}": v for k, v in flags.items()}
    reply = site.infer(name, {"X": [1]}, parameters=parameters)
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]["TOTAL"][0][0]


def direct(triton, name, datatype="FP32", shape=(1,), **parameters):
    entry = {"name": "X", "datatype": datatype, "shape": shape, "data": [1]}
    body = {"inputs": [entry], "parameters": parameters}
    return triton.request("POST", f"/v2/models/{name}/infer", json=body)


def test_a_paused_sequence_keeps_its_model_while_others_come_and_go(site, triton):
    site.limit(max_models=2)
    step(site, "sum", 1, start=True)
    x, whole = {"X": np.ones((1, 1), np.int32)}, {"sequence_start": True, "sequence_end": True}
    key = [("authorization", bearer("user")["Authorization"])]
    site.address = site.grpc_address
    with Port(site) as port:
        for sequence in range(2, 1502):
            port.infer(request("sum", x, sequence_id=sequence, **whole), metadata=key)
    for name in "abc":
        site.ran(name)
    assert held(triton) == {"sum", "c"}
    site.limit(idle_ms=300)
    wait_for(lambda: held(triton) == {"sum"})
    assert step(site, "sum", 1, end=True) == 2
    wait_for(lambda: not held(triton))  # long before it would have idled out


def test_a_model_makes_room_once_its_sequences_have_ended_or_idled_out(site, triton):
    site.limit(max_models=1)
    step(site, "sum", 1, start=True)
    step(site, "sum", 1, end=True)
    step(site, "brief", 1, start=True)
    began = time.monotonic()
    assert site.ran("a") == "a/1" and time.monotonic() - began > 3


@pytest.mark.parametrize("limit", [{"max_models": 3}, {"idle_ms": 1500}])
def test_a_model_that_another_calls_stays(site, triton, limit):
    site.ran("inner")
    with callers(1, lambda: site.infer("outer", X), pause=0.1) as results:
        wait_for_more(results, 2)
        site.limit(**limit)
        for name in "abcd":
            site.ran(name)
        wait_for(lambda: "a" not in held(triton))
        wait_for_more(results, 3)
    assert not failures(results) and {"inner", "outer"} <= held(triton)


@pytest.mark.parametrize("limit", [{"max_models": 3}, {"idle_ms": 1500}])
@pytest.mark.parametrize("name", ["inner", "whole"])
def test_a_model_that_tritons_own_clients_call_stays(site, triton, name, limit):
    site.ran(name)
    with callers(1, lambda: direct(triton, name), pause=0.1) as results:
        site.limit(**limit)
        for other in "abcd":
            site.ran(other)
        wait_for(lambda: "a" not in held(triton))
        wait_for_more(results, 3)
    assert not failures(results)


def fill_with_a_model_that_others_have_called(site, triton):
    """Returns once they have paused for long enough that `inner` has no work."""
    site.limit(max_models=2)
    for name in ("inner", "a"):
        site.ran(name)
    for _ in range(10):  # more than the probes that may be under way
        direct(triton, "inner").raise_for_status()
    probes = triton.control("inner").lines().count("probe")
    wait_for(lambda: triton.control("inner").lines().count("probe") > probes + 8)


def test_a_short_request_to_one_model_does_not_cost_others_theirs(site, triton):
    fill_with_a_model_that_others_have_called(site, triton)
    with ThreadPoolExecutor() as pool:
        short = pool.submit(site.ran, "a", id="short", parameters={"sleep_ms": 300})
        wait_for(lambda: "short" in triton.control("a").lines())
        assert (site.ran("b"), short.result()) == ("b/1", "a/1")
    assert held(triton) == {"inner", "b"}


def test_two_loads_at_once_take_turns_in_the_place_that_others_do_not_need(site, triton):
    fill_with_a_model_that_others_have_called(site, triton)
    triton.control("b").set("wait")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.ran, "b")
        try:
            wait_for(lambda: held(triton, "LOADING"))
            assert_error(site.infer("c", X, timeout_ms=200), 504, "deadline_exceeded", "load")
        finally:
            triton.control("b").clear("wait")
        assert (first.result(), site.ran("c")) == ("b/1", "c/1")
    assert held(triton) == {"inner", "c"}


def test_a_model_that_others_have_called_makes_room_if_no_other_comes_free(site, triton):
    fill_with_a_model_that_others_have_called(site, triton)
    triton.control("a").set("hang")
    with ThreadPoolExecutor() as pool:
        long = pool.submit(site.ran, "a")
        try:
            wait_for(lambda: site.metric("inflight_requests", model="a"))
            assert site.ran("b") == "b/1" and held(triton) == {"a", "b"}
        finally:
            triton.control("a").clear("hang")
        assert long.result() == "a/1"


def test_a_sequence_of_tritons_own_client_may_pause(site, triton):
    site.http.get("/v2/models/brief/config").raise_for_status()
    sequence = {"datatype": "INT32", "shape": (1, 1), "sequence_id": 9}
    direct(triton, "brief", **sequence, sequence_start=True).raise_for_status()
    site.limit(max_models=2, idle_ms=300)
    for name in "ab":
        site.ran(name)
    assert direct(triton, "brief", **sequence).json()["outputs"][0]["data"] == [2]
    wait_for(lambda: not held(triton))


def test_the_calls_that_probes_cause_keep_no_model_for_ever(site, triton):
    site.http.get("/v2/models/ping/config").raise_for_status()
    for name in ("pong", "ping", "inner", "outer"):
        site.ran(name)
    wait_for(lambda: triton.control("inner").lines().count("inner") > 3)
    site.limit(idle_ms=1000)
    wait_for(lambda: not held(triton))


def test_two_gateways_do_not_keep_a_model_with_their_probes(site, triton, tmp_path):
    with Gateway(tmp_path, triton, loading=LOADING | {"idle_ms": 3000}, health=QUICK) as other:
        site.limit(idle_ms=3000)
        assert site.ran("a") == "a/1" and other.infer("a", X).is_success
        wait_for(lambda: not held(triton))


def test_probes_do_not_change_the_order_of_use(site, triton):
    site.limit(max_models=3)
    for name in "abcbac":
        site.ran(name)
    for _ in range(3):
        site.http.get("/health/deep?model=b").raise_for_status()
    site.ran("d")
    assert held(triton) == {"a", "c", "d"}
    site.ran("b")
    assert held(triton) == {"b", "c", "d"}
