"""Requests run alone only as far as that has saved others."""

import pytest

from gateway.routing.isolation import Isolation, Suspicion
from gateway.tensors.tensor import Request, Tensor


def request(number):
    return Request([Tensor("X", "INT32", (1,), [number.to_bytes(4)])])


BAD, GOOD = request(0), request(1)


def second_runs(isolation, now):
    return sum(iter(lambda: isolation.take_second_run(now), False))


def test_second_runs_that_save_nobody_become_rare():
    isolation = Isolation(100)
    assert second_runs(isolation, 100) == 8
    assert second_runs(isolation, 111) == 2
    isolation.served_alone("peer", GOOD, True, 111)
    assert second_runs(isolation, 111) == 3


def test_a_suspect_starts_alone_only_while_there_are_victims():
    isolation = Isolation(100)
    isolation.failed_alone("theirs", BAD, 100)
    assert not isolation.suspicion("theirs", BAD, 100)
    isolation.served_alone("ours", GOOD, True, 100)
    assert isolation.suspicion("new", BAD, 100) is Suspicion.INPUT
    assert isolation.suspicion("theirs", GOOD, 100) is Suspicion.CONNECTION
    assert not isolation.suspicion("ours", GOOD, 100)
    isolation.under_way = 16
    assert not isolation.suspicion("theirs", GOOD, 100) and isolation.suspicion("new", BAD, 100)
    isolation.failed_alone("theirs", BAD, 111)
    assert not isolation.suspicion("theirs", BAD, 111)


def test_a_suspect_is_forgotten_when_it_succeeds_after_a_while_or_among_too_many():
    isolation = Isolation(100)
    isolation.failed_alone("theirs", BAD, 100)
    isolation.served_alone("theirs", GOOD, True, 109)
    assert not isolation.suspicion("theirs", GOOD, 109) and isolation.suspicion(None, BAD, 109)
    assert not isolation.suspicion(None, BAD, 111)
    for number in range(2000):
        isolation.failed_alone(None, request(number), 111)
    assert sum(bool(isolation.suspicion(None, request(n), 111)) for n in range(2000)) == 1024


@pytest.mark.parametrize("others", [True, False])
def test_failures_take_less_than_half_of_a_model_that_others_want(others):
    now, failing, isolation = 100.0, 0.0, Isolation(100)
    while now < 110:
        if others:
            isolation.served(0.01, now)
        now, failing = now + 0.02, failing + 0.02
        isolation.charge(0.02, now)
        now += isolation.pause(now + 60, now)
    assert failing < 4 if others else failing > 9.9
