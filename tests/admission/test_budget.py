import pytest

from gateway.admission.budget import ByteBudget, ByteClaim
from gateway.admission.priority import Priority
from gateway.config.settings import Limits
from gateway.errors import Overloaded

MB = 10**6
LIMITS = Limits(max_queued_bytes=100 * MB)


def fill(budget, model, size, priority=Priority.NORMAL):
    claims = []
    with pytest.raises(Overloaded, match=r"limits\.max_queued_bytes"):
        while True:
            claim = ByteClaim(budget, LIMITS)
            claim.assign(model, priority)
            claim.grow(size)
            claims.append(claim)
    return claims


def test_a_flood_leaves_room_for_other_models_and_for_small_requests():
    budget = ByteBudget()
    groups = [
        fill(budget, "a", MB, Priority.LOW),
        fill(budget, "a", MB),
        fill(budget, "b", MB),
        fill(budget, "a", MB // 10),
        fill(budget, "c", MB // 10),
    ]
    assert [len(claims) for claims in groups] == [50, 25, 12, 31, 99]
    assert budget.held == 100 * MB
    for claims in groups:
        for claim in claims:
            claim.release()
    assert budget.held == sum(budget.by_model.values()) == 0


def test_high_priority_may_use_what_a_flood_of_its_own_model_leaves():
    budget = ByteBudget()
    fill(budget, "a", MB)
    assert len(fill(budget, "a", MB, Priority.HIGH)) == 25


def test_a_model_that_is_named_only_in_the_body_gets_no_larger_share():
    budget = ByteBudget()
    fill(budget, "a", MB)
    claim = ByteClaim(budget, LIMITS)
    claim.grow(MB)
    with pytest.raises(Overloaded):
        claim.assign("a", Priority.NORMAL)


def test_a_lone_request_may_exceed_the_budget():
    assert len(fill(ByteBudget(), "a", 500 * MB)) == 1


def test_a_tenants_replies_of_all_models_leave_room_for_another_tenants():
    budget = ByteBudget()

    def reserve(tenant, model):
        claim = ByteClaim(budget, LIMITS)
        claim.tenant, claim.model = tenant, model
        return claim.reserve_reply(10 * MB)

    assert [sum(reserve("flood", model) for _ in range(10)) for model in "ab"] == [5, 1]
    assert reserve("other", "b")
