"""A good rollout, a bad one that is tried again and again, and one that shadows all along."""

from functools import partial
from time import monotonic

from benchmarks.soak.callers import PATIENT_MS
from benchmarks.soak.traffic import through_rollout
from tests.rollouts.rig import CANDIDATE
from tests.support.repository import write_model
from tests.tenants.teams import as_tenant

ENDS = {"good": "done", "bad": "rolled_back", "endless": "shadowing"}
ENDS_WITHIN = 60


def with_versions(triton):
    for version in (2, 3):
        write_model(triton.repository, "rolling", CANDIDATE, version)
    triton.control("rolling").set("wrong-3")
    return triton


def settings(seconds):
    """The good one's stages are spread over the run."""

    def to(version, **own):
        sides = {"from": 1, "to": version}
        return {side: {"model": "rolling", "version": v} for side, v in sides.items()} | own

    rollouts = {
        "good": to(2, shadow=1, steps=[25, 100], step_requests=30, step_ms=int(250 * seconds)),
        "bad": to(3, attempt=1),
        "endless": to(3, shadow=1, compare="off", step_requests=10**9),
    }
    return {"store": "store", "rollouts": rollouts}


async def check(gateway, caller, results):
    until = monotonic() + ENDS_WITHIN
    while True:
        report = gateway.http.get("/status", headers=as_tenant("ops")).json()
        found = {each["name"]: each for each in report["rollouts"]}
        running = [name for name in ("good", "bad") if found[name]["state"].endswith("ing")]
        if not running or monotonic() > until:
            break
        for name in running * 10:
            kind = partial(through_rollout, name=name)
            kind.__name__ = through_rollout.__name__
            await caller.call(kind, PATIENT_MS)
    caller.hang_up()
    for name, state in ENDS.items():
        if found[name]["state"] != state:
            results.violate("rollouts", f"{name} is not {state}: {found[name]}")
    shadows = found["endless"]["to"]["requests"]
    rollbacks = gateway.log().count('rollout \\"bad\\" was rolled back')
    print(f"Wrong answers of shadows: {shadows}. Rollbacks of the bad version: {rollbacks}.")
    if not shadows:
        results.violate("rollouts", "nothing was shadowed")
