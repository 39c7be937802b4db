"""Which retries each error allows."""

import pytest

from gateway.errors import InvalidRequest, ModelError, Overloaded, ReplicaLost, Unavailable
from gateway.routing.retry import Allowance, Outcome, Retry, RetryPolicy, for_each
from gateway.triton import failures

ANOTHER_PLACE = [Retry.ELSEWHERE, Retry.AFTER_A_LOAD, Retry.ON_ANOTHER_TARGET]
ANOTHER_CONFIG = [Retry.ON_ANOTHER_CONFIG, Retry.DECODED_AGAIN]
LOST = Outcome.of(ReplicaLost(""))


def shared(error):
    error.shared = True
    return error


@pytest.mark.parametrize(
    ("error", "if_it_may_run_twice", "otherwise"),
    [
        (Unavailable(""), ANOTHER_PLACE, ANOTHER_PLACE),
        (failures.NotSent(""), ANOTHER_PLACE, ANOTHER_PLACE),
        (failures.ModelGone(""), ANOTHER_PLACE, ANOTHER_PLACE),
        (failures.ConfigMismatch(""), ANOTHER_CONFIG, ANOTHER_CONFIG),
        (failures.Stopping(""), ANOTHER_PLACE, []),
        (ReplicaLost(""), ANOTHER_PLACE, []),
        (failures.Raised(""), [Retry.TO_COMPARE], []),
        (shared(failures.Raised("")), [Retry.TO_COMPARE, Retry.ALONE], []),
        (shared(InvalidRequest("")), [Retry.ALONE], []),
        (shared(failures.RefusedByTriton("")), [], []),
        (InvalidRequest(""), [], []),
        (ModelError(""), [], []),
        (failures.ProcessGone(""), [], []),
        (shared(failures.MayStillRun("")), [], []),
        (Overloaded("", reason="deadline"), [], []),
    ],
)
def test_after(error, if_it_may_run_twice, otherwise):
    policy, outcome = RetryPolicy(), Outcome.of(error)
    assert policy.options(outcome, Allowance(runs_again=True)) == if_it_may_run_twice
    assert policy.options(outcome, Allowance(runs_again=False)) == otherwise


def test_a_request_runs_at_most_twice_and_waits_for_three_loads():
    policy, left, gone = RetryPolicy(), Allowance(True), Outcome.of(failures.ModelGone(""))
    for outcome in (gone, LOST, gone):
        assert Retry.AFTER_A_LOAD in policy.options(outcome, left)
        policy.spend(Retry.AFTER_A_LOAD, outcome, left)
    assert policy.options(LOST, left) == []
    assert policy.options(gone, left) == [Retry.ELSEWHERE, Retry.ON_ANOTHER_TARGET]


@pytest.mark.parametrize("kind", [InvalidRequest, failures.Raised, failures.ConfigMismatch])
def test_no_caller_of_a_merged_call_gets_its_error_and_each_runs_again(kind):
    errors, policy = for_each(shared(kind("quotes an input")), 3), RetryPolicy()
    assert errors[0].half is None and errors[1].half is errors[2].half is not None
    retries_left(policy)
    for error in errors:
        assert "quotes" not in error.message + error.detail
        assert Retry.IN_HALVES in policy.options(Outcome.of(error), Allowance(merged=True))


def test_input_that_killed_a_process_is_not_looked_for():
    gone = failures.ProcessGone("")
    assert for_each(gone, 2) == [gone, gone]


def retries_left(policy):
    count = 0
    while policy.options(LOST, left := Allowance(True)):
        policy.spend(Retry.ELSEWHERE, LOST, left)
        count += 1
    return count


def test_a_quiet_time_saves_up_no_storm_of_retries():
    rested = RetryPolicy()
    for _ in range(1000):
        rested.deposit()
    assert retries_left(rested) == retries_left(RetryPolicy()) > 0


def test_retries_settle_at_a_tenth_of_the_requests():
    policy, retries = RetryPolicy(), 0
    retries_left(policy)
    for _ in range(1000):
        policy.deposit()
        retries += retries_left(policy)
    assert 95 <= retries <= 100


def test_bad_input_leaves_the_budget_to_lost_replicas():
    policy = RetryPolicy()
    policy.spend(Retry.ALONE, Outcome.of(shared(InvalidRequest(""))), Allowance(True))
    assert retries_left(policy) == retries_left(RetryPolicy())
