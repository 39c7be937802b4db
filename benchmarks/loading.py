"""Serves 200 models on a Triton with room for 10, to requests that follow Zipf's law.

It compares the hit rate with that of an ideal LRU cache, and a cold request with Triton's own load.
Meanwhile one more caller keeps asking the most popular model, to show whether it waits for loads.
"""

import argparse
import random
import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from benchmarks.measure import met, print_machine, print_table
from benchmarks.servers import add_model, scratch
from tests.health.faults import callers
from tests.loading.rig import held, together
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for

MODELS = [f"m{rank:03}" for rank in range(200)]
ROOM, EXPONENT, GOAL = 10, 1.2, 1.2
POPULARITY = [rank**-EXPONENT for rank in range(1, len(MODELS) + 1)]
# Triton's flags, and for each run the callers, loading.max_overlap and its share of the time.
TRITONS = {
    "Triton's default flags": ([], [(1, 0, 3), (1, 1, 3), (4, 0, 1), (4, 4, 1)]),
    "--disable-auto-complete-config": (["--disable-auto-complete-config"], [(1, 0, 1), (1, 10, 1)]),
}


class Answer(NamedTuple):
    sent_at: float
    model: str
    seconds: float
    cold: bool
    ok: bool


def ask(gateway, model):
    began = time.perf_counter()
    reply = gateway.infer(model, {"X": [1.0]})
    cold = "load;" in reply.headers.get("server-timing", "")
    return Answer(began, model, time.perf_counter() - began, cold, reply.is_success)


def own_load(triton, count=8):
    """The median seconds that a load takes on Triton's own port."""
    times = []
    for name in MODELS[-count:]:
        began = time.perf_counter()
        triton.request("POST", f"/v2/repository/models/{name}/load").raise_for_status()
        times.append(time.perf_counter() - began)
        triton.request("POST", f"/v2/repository/models/{name}/unload").raise_for_status()
    return np.median(times)


def ideal_hit_rate(answers, counted):
    """Of an LRU cache that loads in no time, for the same requests in the same order."""
    cache, hits = OrderedDict(), 0
    for answer in sorted(answers):
        hits += answer.model in cache and answer in counted
        cache[answer.model] = cache.pop(answer.model, None)
        if len(cache) > ROOM:
            cache.popitem(last=False)
    return hits / len(counted)


def milliseconds(answers):
    p50, p99 = np.percentile([each.seconds * 1000 for each in answers], [50, 99])
    return f"{p50:.1f} / {p99:.1f}"


def run(folder, triton, load_seconds, count, overlap, seconds):
    loading = {"on_demand": True, "max_models": ROOM, "max_overlap": overlap}
    draw = random.Random(1).choices
    with Gateway(folder, triton, workers=2, loading=loading) as gateway:
        # Every cold request that is measured then has to make room.
        together(lambda name: ask(gateway, name), MODELS[:ROOM])
        wait_for(lambda: not held(triton, "UNLOADING"))
        first = [ask(gateway, name) for name in reversed(MODELS[:ROOM])]
        with callers(1, lambda: ask(gateway, MODELS[0])) as quiet:
            time.sleep(2)
        with (
            callers(1, lambda: len(held(triton, "READY", "LOADING")), pause=0.1) as loaded,
            callers(1, lambda: ask(gateway, MODELS[0])) as beside,
            callers(count, lambda: ask(gateway, *draw(MODELS, POPULARITY)), pause=0) as answers,
        ):
            time.sleep(seconds)
    cold = [each.seconds / load_seconds for each in answers if each.cold]
    # Loads that run side by side, or on a busy machine, take Triton longer than a lone one.
    loads = [line["ms"] / 1000 for line in gateway.log_lines() if line.get("event") == "load"]
    return [
        count,
        overlap,
        len(answers),
        sum(not each.ok for each in (*answers, *beside)),
        max(loaded),
        f"{1 - len(cold) / len(answers):.1%}",
        f"{ideal_hit_rate([*first, *answers, *beside], set(answers)):.1%}",
        f"{np.median(cold):.2f}x / {np.percentile(cold, 90):.2f}x",
        f"{np.median(loads[-len(cold) :]) / load_seconds:.2f}x",
        met(np.median(cold) <= GOAL),
        milliseconds(quiet),
        milliseconds(beside),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=100, help="of traffic, in all runs")
    unit = parser.parse_args().seconds / sum(r[2] for _, runs in TRITONS.values() for r in runs)
    print_machine()
    head = ["Callers", "`max_overlap`", "Requests", "Errors", "Most loaded", "Hit rate"]
    head += ["Ideal LRU", "Cold request / own load, p50 / p90", "Of that in Triton's load, p50"]
    head += [f"Cold p50 within {GOAL}x", "Loaded model alone, p50 / p99 ms", "During loads"]
    for title, (flags, runs) in TRITONS.items():
        with scratch() as folder:
            triton = Triton(folder, {}, "--model-control-mode=explicit", FEW_THREADS, *flags)
            for name in MODELS:
                add_model(triton, name, "mirror", [-1], [-1])
            with triton:
                load = own_load(triton)
                rows = [
                    run(folder / str(n), triton, load, count, overlap, share * unit)
                    for n, (count, overlap, share) in enumerate(runs)
                ]
        print_table(head, rows, f"{title}: its own load takes {load:.2f} s")


if __name__ == "__main__":
    main()
