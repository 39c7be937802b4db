"""Whole rollouts on a simulated clock, judged by the coordinator's own objects."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gateway.config.rollout import Rollout
from gateway.rollouts.document import Stored
from gateway.rollouts.member import Member
from gateway.rollouts.standing import Standing, State
from gateway.rollouts.tally import Side, Tally, note

DEFAULTS = Rollout.model_validate({"from": "old", "to": "new"})
LATENCIES = {
    "steady": lambda rng, n: rng.normal(0.02, 0.0005, n),
    "exponential": lambda rng, n: rng.exponential(0.02, n),
    "long tail": lambda rng, n: 0.01 * (1 + rng.pareto(1.1, n)),
    "two halves": lambda rng, n: rng.choice([0.005, 0.2], n) * rng.uniform(0.9, 1.1, n),
    "slow twentieth": lambda rng, n: rng.choice([0.5, *[0.01] * 19], n) * rng.uniform(0.9, 1.1, n),
}
LOOK_EVERY = 50  # requests of `to`, and after each one that fails or disagrees


@dataclass(frozen=True)
class World:
    errors: float = 0.0  # of both sides
    extra_errors: float = 0.0
    disagreement: float = 0.0
    latency: str | None = None
    slower: float = 1.0
    rate: float = 5.0  # requests a second
    breaks_after: int = 0  # of its requests, before which `to` has no extra errors


class Result(NamedTuple):
    standing: Standing
    requests: int  # on `to`, since it broke


@functools.cache
def _buckets(latency, slower):
    counts = {}
    for seconds in LATENCIES[latency](np.random.default_rng(0), 50_000) * slower:
        note(counts, seconds)
    return list(counts), np.array(list(counts.values())) / 50_000


def _side(rng, requests, errors, timed, latency, slower=1.0):
    times = {}
    if latency:
        buckets, chances = _buckets(latency, slower)
        counts = rng.multinomial(timed, chances).tolist()
        times = {bucket: count for bucket, count in zip(buckets, counts, strict=True) if count}
    return Side(int(requests), int(errors), times, times)


def _until_next_look(rng, world, rollout, standing, extra):
    shadows, errors = standing.state is State.SHADOWING, world.errors + extra
    bad = errors + (1 - errors) * world.disagreement * shadows
    count = min(first_bad := int(rng.geometric(bad)) if bad else math.inf, LOOK_EVERY)
    failed = first_bad == count and rng.random() < errors / bad
    others = rng.negative_binomial(count, rollout.shadow if shadows else standing.stage / 100)
    new = _side(rng, count, failed, count - failed, world.latency, world.slower)
    if not shadows:
        wrong = rng.binomial(others, world.errors)
        return Tally(_side(rng, others, wrong, others - wrong, world.latency), new)
    # Only what `from` has answered is shadowed.
    wrong = rng.negative_binomial(count + others, 1 - world.errors)
    old = _side(rng, count + others + wrong, wrong, count, world.latency)
    return Tally(old, new, count - failed, int(first_bad == count and not failed))


def exchange(member, stored, now, number=1):
    member.begin_exchange(number)
    member.change(stored, member.rollout.shadow > 0, now)
    member.end_exchange(stored.rollouts[member.rollout.key])


def run(world, seed, rollout=DEFAULTS):
    rng, member, stored = np.random.default_rng(seed), Member("only", rollout), Stored("price")
    exchange(member, stored, now := 0.0)
    on_to = while_sound = 0
    while (standing := member.known).runs:
        extra = world.extra_errors * (on_to >= world.breaks_after)
        tally = _until_next_look(rng, world, rollout, standing, extra)
        while_sound += tally.new.requests * (on_to < world.breaks_after)
        on_to += tally.new.requests
        now += (tally.old.requests + tally.new.requests * bool(standing.stage)) / world.rate
        member.add(standing.stage, tally, now)
        exchange(member, stored, now, on_to)
    return Result(standing, on_to - while_sound)


def share_rolled_back(world, seeds, rollout=DEFAULTS, within=math.inf):
    results = [run(world, seed, rollout) for seed in seeds]
    out = [each.standing.state is State.ROLLED_BACK and each.requests <= within for each in results]
    return sum(out) / len(out)
