"""Callers are kept from a replica that is broken, cold or frozen, and from no other."""

import pytest

from tests.health import faults, lifelike
from tests.health.faults import callers, failures, is_in, wait_for_more, wait_for_state
from tests.health.lifelike import BAD_SIGNAL, SIGNAL, callers_seen, checked
from tests.support.instrumented import Instrumented
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

SOURCES = {
    "needs_64": checked(lifelike.BATCHING, fewest=64, seconds=0.005),
    "no_probe": checked(varied=True, seconds=0.005),  # no generated input passes
    "plain": checked(seconds=0.005),
    "vllm": lifelike.VLLM,
}


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    first, second = (Triton(tmp_path_factory.mktemp("triton"), SOURCES) for _ in range(2))
    with first, second:
        yield first, second


@pytest.fixture(scope="module")
def gateway(tritons, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), *tritons, health=faults.QUICK) as server:
        yield server


def load(gateway, model, inputs=SIGNAL, **fields):
    return callers(3, lambda: gateway.infer(model, inputs, **fields))


def wait_until_called(triton, model):
    before = callers_seen(triton, model)
    wait_for(lambda: callers_seen(triton, model) >= before + 10)


def test_a_replica_that_fails_from_its_start_draws_no_traffic(tritons, tmp_path):
    """To a new gateway, it has never served anything."""
    tritons[0].control("plain").set("broken")
    try:
        with Gateway(tmp_path, *tritons, health=faults.QUICK) as gateway:
            with load(gateway, "plain") as responses:
                wait_for_more(responses, 300)
            assert failures(responses).total() <= 6
            wait_for(lambda: is_in(gateway, "plain", "failed", replica=tritons[0].address))
            assert gateway.status("ready") == 200
    finally:
        tritons[0].control("plain").clear("broken")


@pytest.mark.parametrize("model", ["plain", "no_probe"])
def test_a_caller_with_nothing_but_bad_input_ejects_nothing(gateway, model):
    ejections = gateway.metric("ejections_total", model=model)
    before = len(faults.logged_states(gateway, model))
    with load(gateway, model, BAD_SIGNAL) as responses:
        wait_for_more(responses, 200)
    assert {response.status_code for response in responses} == {502}
    assert gateway.metric("ejections_total", model=model) == ejections
    assert "failed" not in faults.logged_states(gateway, model)[before:]
    assert gateway.status("ready") == 200


def test_a_probe_with_callers_shapes_finds_one_broken_replica_and_then_both(gateway, tritons):
    controls = [triton.control("needs_64") for triton in tritons]
    try:
        with load(gateway, "needs_64") as responses:
            wait_for_state(gateway, "needs_64", "healthy", replicas=2)
            wait_until_called(tritons[0], "needs_64")
            controls[0].set("broken")
            wait_for_more(responses, 400)
            wait_for_state(gateway, "needs_64", "failed")
            assert failures(responses).total() <= 12
            assert gateway.status("ready") == 200

            controls[1].set("broken")
            wait_for(lambda: gateway.status("ready") == 503)
    finally:
        for control in controls:
            control.clear("broken")
    wait_for_state(gateway, "needs_64", "healthy", replicas=2)


def test_without_a_probe_a_broken_replica_is_ejected_and_comes_back_on_trial(gateway, tritons):
    control = tritons[0].control("no_probe")
    with load(gateway, "no_probe") as responses:
        wait_until_called(tritons[0], "no_probe")
        control.set("full")  # a sticky error that met a probe would keep it out until it is healed
        try:
            wait_for_more(responses, 400)
            assert gateway.metric("ejections_total", model="no_probe")
        finally:
            control.clear("full")
        wait_until_called(tritons[0], "no_probe")
    assert failures(responses).total() <= 12


def test_a_replica_that_returns_is_probed_before_it_is_called(gateway, tritons):
    control = tritons[0].control("plain")
    tritons[0].stop()
    control.set("cold")
    seen = len(control.lines())
    with callers(2, lambda: gateway.infer("plain", SIGNAL, timeout_ms=1500)) as responses:
        tritons[0].start()
        wait_until_called(tritons[0], "plain")
    control.clear("cold")
    assert control.lines()[seen] == "probe"
    assert not failures(responses)


def assert_lost(events):
    name, data = list(events)[-1]
    assert (name, data.get("code")) == ("error", "replica_lost")


@pytest.mark.parametrize("leaves", [False, True], ids=["stays", "leaves the list"])
def test_a_stream_on_a_frozen_replica_is_told(tritons, tmp_path, leaves):
    """One that has left has its channels closed, which cancels its calls."""
    with Instrumented(tmp_path, tritons[0]) as gateway:
        with lifelike.long_stream(gateway, "vllm") as events:
            if leaves:
                gateway.replace_settings(triton=[tritons[1].address])
                wait_for(lambda: faults.messages(gateway, "has left"), 20)
            with lifelike.frozen(tritons[0]):
                assert_lost(events)
                if leaves:
                    wait_for(lambda: not gateway.metric("inflight_requests", model="vllm"), 20)
        wait_for(lambda: gateway.infer("no_probe", SIGNAL).status_code == 200, 20)
        wait_for(lambda: not gateway.metric("inflight_requests", model="vllm"), 20)
    assert "Traceback" not in gateway.log()
