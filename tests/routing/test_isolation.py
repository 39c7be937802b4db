"""Requests run alone only as far as that has saved others."""

from gateway.routing.isolation import Isolation, Suspicion
from gateway.tensors.tensor import Request, Tensor
from tests.admission.simulation import Clock

BAD, GOOD = (Request([Tensor("X", "UINT8", (1,), [data])]) for data in (b"0", b"1"))


def second_runs(isolation):
    return sum(iter(isolation.take_second_run, False))


def test_second_runs_that_save_nobody_become_rare():
    clock = Clock()
    isolation = Isolation(lambda: clock.now)
    assert second_runs(isolation) == 8
    clock.run(11)
    assert second_runs(isolation) == 2
    isolation.served_alone("peer", GOOD, was_victim=True)
    assert second_runs(isolation) == 3


def test_a_suspect_starts_alone_only_while_there_are_victims():
    clock = Clock()
    isolation = Isolation(lambda: clock.now)
    isolation.failed_alone("theirs", BAD)
    assert not isolation.suspicion("theirs", BAD)
    isolation.served_alone("ours", GOOD, was_victim=True)
    assert isolation.suspicion("new", BAD) is Suspicion.INPUT
    assert isolation.suspicion("theirs", GOOD) is Suspicion.CONNECTION
    assert not isolation.suspicion("ours", GOOD)
    isolation.under_way = 16
    assert not isolation.suspicion("theirs", GOOD) and isolation.suspicion("new", BAD)
    clock.run(11)
    isolation.failed_alone("theirs", BAD)
    assert not isolation.suspicion("theirs", BAD)
