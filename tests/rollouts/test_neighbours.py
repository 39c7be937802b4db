"""Rollouts beside loading on demand, capture, autoscaling and health."""

import json
import subprocess
import time

import pytest

from tests.loading.rig import CONTROL, XY, held
from tests.rollouts.rig import ZERO, RollingSite, rollout
from tests.support import repository as models
from tests.support.servers import COMMAND, Triton, wait_for

pytestmark = pytest.mark.slow

ENDLESS = {"shop": rollout(to="new", step_requests=10**9, **{"from": "old"})}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    source = models.ModelSource("candidate", XY + "max_batch_size: 4")
    sources = dict.fromkeys(("old", "new", "third"), source)
    with Triton(tmp_path_factory.mktemp("triton"), sources, *CONTROL) as server:
        yield server


@pytest.fixture(scope="module")
def site(tmp_path_factory, triton):
    settings = {"store": "store", "workers": 1, "rollouts": ENDLESS, "loading": room_for(1)}
    with RollingSite(tmp_path_factory.mktemp("site"), triton, **settings) as server:
        yield server


def room_for(count):
    return {"on_demand": True, "max_models": count}


def shadow(site, count, figure="compared", **fields):
    wanted = site.standing("shop")[figure] + count

    def send():
        return site.infer("shop", ZERO, **fields).json()["model"]

    served = site.send_until(lambda standing: standing[figure] >= wanted, "shop", send)[1]
    assert set(served) == {"old"}
    return len(served)


def test_a_shadow_never_takes_the_place_of_from(site, triton):
    for _ in range(4):
        shadow(site, 1, "dropped")
    assert not site.events("unload") and held(triton) == {"old"}

    site.change(loading=room_for(2))
    shadow(site, 3)
    assert site.infer("third", ZERO).is_success
    assert held(triton) == {"old", "third"}


def test_a_shadow_is_no_demand_no_record_and_no_probe(site, triton):
    every = {name: {"capture": 1} for name in ("old", "new", "shop")}
    site.change(loading=room_for(3), capture={"dir": "captured"}, models=every)
    sent = shadow(site, 3)
    before = len(triton.control("new").lines("journal-1"))
    sent += shadow(site, 6, id="probe")
    assert sum(each != "probe" for each in triton.control("new").lines("journal-1")[before:]) >= 3
    assert site.metric("replicas_wanted", model="old") > 0
    assert site.metric("replicas_wanted", model="new") == 0

    def captured():
        command = [*COMMAND, "requests", "--dir", site.folder / "captured"]
        lines = subprocess.run(command, capture_output=True).stdout.splitlines()
        return len(lines) >= sent and [json.loads(line)["model"] for line in lines]

    assert wait_for(captured) == ["old"] * sent


def test_a_hang_of_both_sides_rolls_nothing_back(site, triton):
    site.change(loading=room_for(3), health={"hung_after_ms": 4000, "probe_interval_ms": 200})
    shadow(site, 1)
    old, new = triton.control("old"), triton.control("new")

    def wait_until(side, state):
        def is_so():
            standing = site.standing("shop")
            assert standing["state"] == "shadowing", standing["reason"]
            return standing[side]["state"] == state

        wait_for(is_so)

    def leave_waiting(name, timeout_ms):
        assert site.infer(name, ZERO, {"X-Timeout-Ms": str(timeout_ms)}).status_code == 504

    old.set("hang-1"), new.set("hang-1")
    leave_waiting("new", 900), leave_waiting("old", 300)
    wait_until("to", "hung"), wait_until("from", "hung")
    old.clear("hang-1")
    wait_until("from", "healthy")
    time.sleep(1)  # two looks of the coordinator's
    new.clear("hang-1")
    wait_until("to", "healthy")
