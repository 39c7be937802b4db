"""What shadows cost callers at full load, and how often the judge is right."""

import argparse
import statistics

import uvloop

from benchmarks.measure import met, print_machine, print_table
from benchmarks.overload.generator import Load, post
from benchmarks.overload.score import WARM_UP, Score
from benchmarks.overload.testbed import DEADLINE, json_body
from benchmarks.servers import add_model, scratch
from tests.rollouts.simulation import LATENCIES, World, share_rolled_back
from tests.support.servers import FEW_THREADS, Gateway, Triton

BATCHES = "max_batch_size: 16 dynamic_batching {}"
# The model's code and config, and either requests a second or a number of callers.
LOADS = {
    "shared": ("One core for both, offered twice its rate", "spinning", "", 100, 0),
    "even": ("One core for both, offered its rate", "spinning", "", 50, 0),
    "batches": ("One core for both, batches, 8 callers", "spinning", BATCHES, 0, 8),
    "own": ("Instances of their own, offered twice their rate", "paced", "", 100, 0),
    "gateway": ("An instant model, 64 callers", "costly", BATCHES, 0, 64),
}


def goodput(folder, load, seconds, rounds):
    """Rounds take turns between the rollout's name and `from` itself, on one gateway."""
    title, code, config, rate, callers = load
    triton = Triton(folder / "triton", {}, FEW_THREADS)
    for name in ("old", "new"):
        add_model(triton, name, code, [-1], [1], config or "max_batch_size: 1")
        (triton.repository / name / "pace").write_text("0.02")
    rollouts = {"rolled": {"from": "old", "to": "new", "step_requests": 10**9}}
    rates = {"old": [], "rolled": []}
    with triton, Gateway(folder / "gateway", triton, store="store", rollouts=rollouts) as gateway:
        for turn in range(2 * rounds):
            name, headers = ("old", "rolled")[(turn + 1) // 2 % 2], {"X-Timeout-Ms": 500}
            run = Load(gateway.port, post(name, json_body(), headers), DEADLINE + 0.1)
            length, seed = WARM_UP / 2 + seconds, turn // 2
            sending = run.poisson(rate, length, seed) if rate else run.closed_loop(callers, length)
            uvloop.run(sending)
            rates[name].append(Score([run], length, DEADLINE, WARM_UP / 2).rate)
        ran = gateway.metric("rollout_compared_total", result="agreed")
        sampled = gateway.metric("rollout_compared_total")
    plain, shadowed = (statistics.mean(rates[name]) for name in ("old", "rolled"))
    kept = shadowed / plain
    kept_by_round = [a / b for a, b in zip(rates["rolled"], rates["old"], strict=True)]
    shown = f"{kept:.1%} ({min(kept_by_round):.0%} to {max(kept_by_round):.0%})"
    shadows = f"{ran:.0f} of {sampled:.0f}"
    return [title, f"{plain:.1f}", f"{shadowed:.1f}", shown, shadows, met(kept >= 0.98)]


def verdicts(runs):
    def row(title, world, **more):
        print(f"| {title} | {share_rolled_back(world, range(runs), **more):.2%} |", flush=True)

    print("\n| `to` | Rolled back |\n|---|---|")
    for errors in (0, 0.005, 0.02, 0.05, 0.1):
        row(f"Equal, and both fail {errors:.1%}", World(errors, disagreement=0.005, rate=2))
    for latency in LATENCIES:
        row(f"Equal, latency {latency}", World(0.005, latency=latency, rate=2))
    for errors in (0, 0.009):
        base = f"from {errors:.1%}"
        row(f"Five points more errors, {base}", World(errors, 0.05, rate=0.1))
        row(f"Five points more disagreement, {base}", World(errors, 0, errors + 0.05, rate=0.1))
        row(f"Fails half, within 20, {base}", World(errors, 0.5 - errors), within=20)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rollouts", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*LOADS, "judge"], default=[*LOADS, "judge"])
    parser.add_argument("--seconds", type=float, default=8, help="of each round (8)")
    parser.add_argument("--rounds", type=int, default=2, help="on each side (2)")
    parser.add_argument("--runs", type=int, default=500, help="of each simulation (500)")
    options, rows = parser.parse_args(), []
    print_machine()
    for name in (each for each in options.only if each in LOADS):
        with scratch() as folder:
            rows.append(goodput(folder, LOADS[name], options.seconds, options.rounds))
    if rows:
        print_table(["Load", "Goodput", "With shadows", "Kept", "Shadows run", "98%"], rows)
    if "judge" in options.only:
        verdicts(options.runs)


if __name__ == "__main__":
    main()
