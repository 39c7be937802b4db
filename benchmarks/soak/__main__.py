"""Runs mixed traffic under seeded faults. Exits 1 on any violation, and keeps the logs."""

import argparse
import asyncio
import contextlib
import math
import re
import shutil
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from time import monotonic

import numpy as np
import uvloop

from benchmarks.measure import print_table
from benchmarks.soak import captures, grpc_callers, resources, rollouts
from benchmarks.soak.callers import KINDS, PATIENT_MS, Caller, PatientCaller, Results
from benchmarks.soak.changes import REFUSAL, Operator, shared_settings
from benchmarks.soak.faults import Faults
from benchmarks.soak.traffic import MODELS, ON_DEMAND, hang_up, long_inference, on_demand
from tests.support.servers import FEW_THREADS, Gateway, Triton, free_port
from tests.support.surroundings import own_tmpdir

WORKERS = 3
MAX_INFLIGHT = 3
GRPC_CALLERS = 1 / 6  # of all
PATIENT_KINDS = long_inference, on_demand, on_demand
ERRORS_FOR_EACH_POISONING = 10 * WORKERS  # each worker must see a few before it ejects a replica
WARM_UP_SHARE = 0.2
SETTLE_SECONDS = 75  # the gateway removes idle shared-memory regions after 30 s


async def traffic(actors, seconds):
    until = monotonic() + seconds
    async with asyncio.TaskGroup() as group:
        for actor in actors:
            group.create_task(actor.run(until))


async def check_recovery(caller, results):
    for kind in [on_demand, *(kind for kind in KINDS if kind is not hang_up)] * 2 * WORKERS:
        if (outcome := await caller.call(kind, PATIENT_MS)) != "ok":
            results.violate("no recovery", f"{kind.__name__}: {outcome}, after the faults ended")
        caller.hang_up()


def check_leaks(read, warm, results):
    allowed = {name: resources.allowance(name, value) for name, value in warm.items()}

    def excess(found):
        return [name for name in found if found[name] > allowed[name]]

    end = resources.lowest(read, SETTLE_SECONDS, lambda found: not excess(found))
    for name in excess(end):
        results.violate(
            "not flat", f"{name}: {end[name]:.0f}, where {allowed[name]:.0f} is allowed"
        )
    rows = [[name, *(f"{at[name]:.0f}" for at in (warm, end, allowed))] for name in warm]
    print_table(["Held while idle", "After warm-up", "At the end", "Allowed"], rows)


def check_log(gateway, faults, results):
    done = faults.done
    for who, harmed in (
        ("a worker", done["kill_worker"]),
        ("the coordinator", done["kill_coordinator"] + done["freeze_coordinator"]),
    ):
        if (deaths := len(re.findall(f"{who} .*; starting another", gateway.log()))) != harmed:
            results.violate("processes", f"{who} was replaced {deaths} times, for {harmed} faults")
    for line in gateway.log().splitlines():
        expected = REFUSAL in line or (done["run_out_of_files"] and "Too many open files" in line)
        if ('"level": "error"' in line and not expected) or "Traceback" in line:
            results.violate("error in the log", line[:3000])
        if '"long" is hung' in line or '"long" is failed' in line:
            results.violate("a slow model was called down", line)
    errors = sum(counts["model_error"] for counts in results.outcomes.values())
    if errors > ERRORS_FOR_EACH_POISONING * faults.done["poison_model"]:
        results.violate("a poisoned replica kept its callers", f"{errors} got its errors")


def check_merging(gateway, results):
    requests, calls = (gateway.metric(f"merged_call_requests_{x}") for x in ("sum", "count"))
    print(f"The merged model served {requests:.0f} requests in {calls:.0f} calls.")
    if requests <= calls:
        results.violate("nothing was merged", "use more callers")


def start_servers(folder, stack, seconds):
    flags = FEW_THREADS, "--model-control-mode=explicit", *(f"--load-model={m}" for m in MODELS)
    tritons = [Triton(folder / name, MODELS | ON_DEMAND, *flags) for name in "ab"]
    tritons = [stack.enter_context(rollouts.with_versions(each)) for each in tritons]
    models = {name: {"keep_loaded": True} for name in MODELS}
    models["capped"]["max_inflight"] = MAX_INFLIGHT
    models["batched"]["split"] = True
    models["merged"]["merge"] = models["embed"]["merge"] = True
    settings = shared_settings(folder / "gateway") | rollouts.settings(seconds)
    settings |= {"workers": WORKERS, "models": models, "grpc_port": free_port()}
    captures.switch_on(settings)
    settings |= own_tmpdir(folder) or sys.exit("The soak needs a tmpfs under `unshare`")
    gateway = stack.enter_context(Gateway(folder / "gateway", *tritons, **settings))
    gateway.wait_until(lambda: gateway.metric("workers") == WORKERS)
    return tritons, gateway, settings["grpc_port"]


def soak(options, folder, results):
    with contextlib.ExitStack() as stack:
        tritons, gateway, grpc_port = start_servers(folder, stack, options.seconds)
        seeds = iter(np.random.default_rng(options.seed).spawn(options.callers + 8))
        faults = Faults(gateway, tritons, next(seeds))
        operator = Operator(gateway, next(seeds), faults, results)
        shared = faults, operator, results, options.grace_ms / 1000
        by_grpc = [
            grpc_callers.GrpcCaller(grpc_port, next(seeds), faults, results)
            for _ in range(math.ceil(options.callers * GRPC_CALLERS))
        ]
        callers = [
            *(
                Caller(f"soak{n}", next(seeds), *shared)
                for n in range(options.callers - len(by_grpc))
            ),
            *(
                PatientCaller(k, f"slow{n}", next(seeds), *shared)
                for n, k in enumerate(PATIENT_KINDS)
            ),
            *by_grpc,
        ]
        read = partial(resources.idle_usage, gateway, tritons, faults)

        uvloop.run(traffic(callers, options.seconds * WARM_UP_SHARE))
        warm = resources.lowest(read, 4)
        uvloop.run(traffic([*callers, faults, operator], options.seconds * (1 - WARM_UP_SHARE)))
        check_leaks(read, warm, results)
        uvloop.run(check_recovery(callers[0], results))
        uvloop.run(by_grpc[0].check_recovery())
        uvloop.run(rollouts.check(gateway, callers[0], results))
        expected = MAX_INFLIGHT * len(tritons)
        permits = resources.usable_permits(gateway, tritons, "capped", expected)
        print(f"Permits that can be used: {permits:.0f} of {expected}. Faults: {dict(faults.done)}")
        if permits != expected:
            results.violate("permits", f"{permits:.0f} can be used, not {expected}")
        check_log(gateway, faults, results)
        check_merging(gateway, results)
        captures.check(gateway, results)
        if failing := gateway.metric("loop_failing"):
            results.violate("loops", f"{failing:.0f} still fail")
        operator.check_reloads()
        loads = gateway.metric("model_loads_total")
        print(f"The operator: {dict(operator.done)}. Models were loaded {loads:.0f} times.")


def report(results):
    for kind in {*KINDS, *PATIENT_KINDS, *grpc_callers.KINDS}:
        counts = results.outcomes[kind.__name__]
        if counts["ok"] + counts["hung up"] <= counts.total() / 2:
            results.violate("too few served to prove anything", f"{kind.__name__}: {dict(counts)}")
    names = sorted({name for counts in results.outcomes.values() for name in counts})
    rows = [[kind, *(counts[name] for name in names)] for kind, counts in results.outcomes.items()]
    print_table(["Requests", *names], sorted(rows))
    print(f"The latest answer came {results.latest * 1000:.0f} ms after its deadline.")
    for rule, details in results.violations.items():
        print(f"\nVIOLATION, {rule} ({len(details)}):", *details[:5], sep="\n- ")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of traffic (600)")
    parser.add_argument("--seed", type=int, default=1, help="fixes requests and faults (1)")
    parser.add_argument("--callers", type=int, default=24, help="at once (24)")
    parser.add_argument(
        "--grace-ms", type=int, default=250, help="how late an answer may come (250)"
    )
    options = parser.parse_args()
    folder, results = Path(tempfile.mkdtemp(prefix="gateway-soak-")), Results()
    print(f"Soak of {options.seconds:.0f} s, seed {options.seed}. Logs: {folder}\n", flush=True)
    try:
        soak(options, folder, results)
    except Exception:  # what was found up to here still needs reporting
        results.violate("the soak could not finish", traceback.format_exc())
    report(results)
    if results.violations:
        sys.exit(f"\nFAILED with seed {options.seed}. The logs are in {folder}")
    shutil.rmtree(folder)
    print("\nPassed.")


if __name__ == "__main__":
    main()
