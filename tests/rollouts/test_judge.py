"""The judge's promises, under the default settings. `make bench-rollouts` has many more runs."""

import statistics

import pytest

from gateway.rollouts.judge import Cause, Judge
from gateway.rollouts.tally import Side, Tally, note
from tests.rollouts.simulation import DEFAULTS, LATENCIES, World, run, share_rolled_back


@pytest.mark.slow
def test_an_equal_version_is_rolled_back_in_under_1_percent_of_runs():
    runs = {World(errors, disagreement=0.005, rate=1): 100 for errors in (0, 0.005, 0.02)}
    runs |= {World(errors, rate=1): 20 for errors in (0.1, 0.3)}
    runs |= {World(0.005, latency=latency, rate=1): 30 for latency in LATENCIES}
    rolled_back = sum(share_rolled_back(world, range(n)) * n for world, n in runs.items())
    assert rolled_back < 0.01 * sum(runs.values())


@pytest.mark.slow
@pytest.mark.parametrize("errors", [0, 0.009])
def test_five_points_worse_is_rolled_back_in_over_99_percent(errors):
    """With so little traffic, no stage has more than its least number of requests."""
    assert share_rolled_back(World(errors, extra_errors=0.05, rate=0.1), range(300)) > 0.99
    assert share_rolled_back(World(errors, disagreement=0.05, rate=0.1), range(500)) > 0.99


@pytest.mark.parametrize("errors", [0, 0.009])
def test_one_that_fails_half_of_its_requests_is_out_within_20(errors):
    assert share_rolled_back(World(errors, 0.5 - errors), range(1000), within=20) > 0.99


def test_good_requests_do_not_hide_a_version_that_breaks_late():
    world = World(0.002, extra_errors=0.5, rate=500, breaks_after=10_000)
    results = [run(world, seed) for seed in range(30)]
    assert {each.standing.cause for each in results} == {Cause.ERRORS}
    requests = [each.requests for each in results]
    assert statistics.median(requests) <= 20 and max(requests) <= 60


@pytest.mark.parametrize("earlier", [Side(), Side(1000, 5)])
@pytest.mark.parametrize(("old", "new"), [(Side(20), Side(20, 6)), (Side(20, 1), Side(20, 8))])
def test_that_holds_in_any_stage_and_with_as_few_requests_on_from(earlier, old, new):
    assert Judge(DEFAULTS, 50, earlier).fault(Tally(old, new), 1).cause is Cause.ERRORS


def test_a_short_stage_before_does_not_let_a_failing_version_be_done():
    judge = Judge(DEFAULTS.model_copy(update={"step_requests": 10}), 100, Side(7))
    assert not judge.passes(Tally(new=Side(28, 10)), 300)
    assert judge.fault(Tally(new=Side(100, 50)), 300).cause is Cause.ERRORS
    chance = Tally(new=Side(100, 10))
    assert judge.passes(chance, 300) and not judge.fault(chance, 300)


@pytest.mark.parametrize("latency", LATENCIES)
def test_twice_as_slow_is_too_slow_and_a_fifth_slower_is_not(latency):
    for slower, cause in ((2, Cause.LATENCY), (1.2, None)):
        world = World(latency=latency, slower=slower)
        assert {run(world, seed).standing.cause for seed in range(3)} == {cause}


def timed(ran, cost, count=1000):
    side = Side(count)
    for _ in range(count):
        side.add_time(ran, cost)
    return side


@pytest.mark.parametrize(
    ("old", "new", "is_slow"),
    [
        ((0.02, 0.01), (0.08, 0.005), False),  # larger batches
        ((0.08, 0.005), (0.02, 0.02), False),  # smaller ones
        ((0.0005, 0.0005), (0.002, 0.002), False),  # too little to measure
        ((0.02, 0.01), (0.04, 0.02), True),
    ],
)
def test_another_load_is_no_slowness(old, new, is_slow):
    judge, tally = Judge(DEFAULTS, 100, timed(*old)), Tally(new=timed(*new))
    assert bool(judge.fault(tally, 300)) is is_slow is not judge.passes(tally, 300)
    assert not judge.fault(tally, 1), "it may still be warming up"


@pytest.mark.parametrize(("waited", "cause"), [(0.03, None), (2.0, Cause.ERRORS)])
def test_a_missed_deadline_counts_only_if_it_was_ample(waited, cause):
    tally = Tally(timed(0.02, 0.02), timed(0.02, 0.02, 100))
    for _ in range(50):
        note(tally.new.unanswered, waited)
    fault = Judge(DEFAULTS, 25, Side()).fault(tally, 1)
    assert (fault and fault.cause) == cause


def test_a_burst_of_bad_callers_that_has_yet_to_reach_from_proves_nothing():
    judge, burst = Judge(DEFAULTS, 75, Side(1000)), Tally(new=Side(6, 6))
    assert judge.watch(burst, Tally(Side(1000), Side(3000)) + burst) == (None, burst)
    assert not judge.fault(burst, 1), "nor at the start of a stage"


def test_a_stage_needs_its_requests_its_time_and_figures_within_the_limits():
    judge = Judge(DEFAULTS, 5, Side())
    assert judge.passes(Tally(Side(4000), Side(200, 2)), 300)
    for new, lasted in ((Side(199), 300), (Side(200), 299), (Side(200, 3), 300)):
        tally = Tally(Side(4000), new)
        assert not (judge.passes(tally, lasted) or judge.fault(tally, lasted))
