import pytest

from gateway.admission.budget import ByteBudget, Claim
from gateway.admission.cpu import Cpu
from gateway.call import Priority
from gateway.errors import Overloaded

MB = 10**6


def fill(budget, model, size, priority=Priority.NORMAL):
    claims = []
    with pytest.raises(Overloaded, match=r"limits\.max_queued_bytes"):
        while True:
            claim = Claim(budget)
            claim.assign(model, priority)
            claim.grow(size)
            claims.append(claim)
    return claims


def test_a_flood_leaves_room_for_other_models_and_for_small_requests():
    budget = ByteBudget(100 * MB)
    groups = [
        fill(budget, "a", MB, Priority.LOW),
        fill(budget, "a", MB),
        fill(budget, "b", MB),
        fill(budget, "a", MB // 10),
    ]
    assert [len(claims) for claims in groups] == [50, 25, 12, 130]
    assert budget.held == budget.size
    for claims in groups:
        for claim in claims:
            claim.settle(0)
    assert budget.held == sum(budget.by_model.values()) == 0


def test_a_lone_request_may_exceed_the_budget():
    assert len(fill(ByteBudget(MB), "a", 5 * MB)) == 1


def test_lasting_lag_sheds_only_what_cannot_meet_its_deadline():
    cpu = Cpu()
    cpu.record_lag(5)
    cpu.screen(left=0.1)  # one stall
    for _ in range(3):
        cpu.record_lag(0.2)
    cpu.screen(left=2)
    with pytest.raises(Overloaded, match="CPU"):
        cpu.screen(left=0.1)
