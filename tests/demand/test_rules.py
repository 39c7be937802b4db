"""What counts, and at which cost, without a scheduler."""

from dataclasses import replace

import pytest

from gateway.demand.estimator import SOME, Demand
from gateway.demand.offers import UNREAD, WINDOW, Offers
from gateway.demand.pace import Pace, Rules
from gateway.tensors.model import Model
from gateway.triton.catalog import Catalog, Counters

A, B, NO_NAME = ("a", "1"), ("b", "1"), ("", "")
PLAIN = Model("a", "1", {}, {})
BATCHING = replace(PLAIN, max_batch=8, mixes_requests=True)


def executions(count, seconds, rows=1, **more):
    ns = round(count * seconds * 1e9)
    sums = {"batches": count, "rows": count * rows, "rows_squared": count * rows**2}
    return Counters(count, requests=count, batch_ns=ns, row_ns=rows * ns, **sums, **more)


def offer(offers, count, target=A, size=100, rows=1, at=100.0):
    for _ in range(count):
        offers.end(offers.begin(target, size, rows, at))


def measured(seconds):
    """A worker that has seen each model take so long."""
    demand, catalog = Demand(lambda _: Rules()), Catalog()
    catalog.change_models({model.key: model for model, _ in seconds})
    demand.follow({"x": catalog})
    catalog.change_counters({m.key: executions(10, each) for m, each in seconds if each}, 99.0)
    for model, _ in seconds:
        demand.refused(model.key, 98.5)
    demand.polled("x", catalog)
    return demand, catalog


def test_unread_requests_are_like_the_decoded_ones_of_their_size():
    offers = Offers()
    offer(offers, 1, size=100, rows=1)
    offer(offers, 1, size=800, rows=8)
    offers.note_malformed("a", 30)
    offer(offers, 5, size=810, rows=UNREAD)
    offer(offers, 50, size=30, rows=UNREAD)
    assert offers.recent(101) == {A: {1: 1, 8: 6}}


def test_requests_that_named_no_model_are_shared_out():
    offers = Offers()
    offer(offers, 1, A)
    offer(offers, 3, B)
    offer(offers, 8, NO_NAME, rows=UNREAD)
    offer(offers, 8, NO_NAME, size=10**6, rows=UNREAD)
    assert offers.recent(101) == {A: {1: 3}, B: {1: 9}}


def test_a_request_counts_once_and_not_at_all_if_it_proves_bad():
    offers = Offers()
    tried_twice, bad = offers.begin(("a", ""), 100, UNREAD, 100), offers.begin(A, 100, 1, 100)
    offers.amend(tried_twice, A, 2)
    offers.amend(tried_twice, B, 2)
    offers.end(bad, counts=False)
    assert offers.recent(101) == offers.open() == {B: {2: 1}}
    assert not offers.recent(101 + WINDOW) and offers.open()


@pytest.mark.parametrize(
    ("model", "rows", "rules", "seconds"),
    [
        (BATCHING, 1, Rules(), 0.18 / 8),
        (BATCHING, 5, Rules(), 0.15),
        (BATCHING, 20, Rules(), 2.5 * 0.18),
        (replace(BATCHING, preferred_batch=4), 1, Rules(), 0.14 / 4),
        (BATCHING, 1, Rules(max_inflight=2), 0.12 / 2),
        (replace(PLAIN, max_batch=8), 2, Rules(), 0.12),
        (replace(PLAIN, max_batch=8), 2, Rules(merged=True), 0.18 / 4),
        (replace(PLAIN, max_batch=8, instances=4), 1, Rules(max_inflight=2), 0.11 / 2),
    ],
)
def test_the_cost_of_a_request_follows_from_small_batches(model, rows, rules, seconds):
    pace = Pace(model)
    pace.add(executions(100, 0.11), 1)
    pace.add(executions(100, 0.12, rows=2), 2)
    assert pace.seconds(rows, rules) == pytest.approx(seconds, rel=0.01)


def test_a_hit_in_the_response_cache_costs_nothing():
    pace = Pace(PLAIN)
    pace.add(executions(10, 0.1, finished=40, cache_hits=30), 1)
    assert pace.seconds(1, Rules()) == pytest.approx(0.025)


def test_an_ensemble_runs_at_the_pace_of_its_slowest_step():
    slow, doubled = replace(PLAIN, name="slow"), replace(PLAIN, name="doubled", instances=2)
    ensemble = replace(PLAIN, steps=(slow.key, doubled.key))
    demand, _ = measured([(ensemble, 0), (slow, 0.1), (doubled, 0.15)])
    offer(demand.offers, 5 * WINDOW)
    assert demand.wanted(101) == {"a": pytest.approx(0.5), "slow": 0, "doubled": 0}


def test_probes_do_not_change_the_cost():
    demand, catalog = measured([(PLAIN, 0.1)])
    for poll in range(1, 100):
        catalog.change_counters({PLAIN.key: executions(10 + poll, 1 / (10 + poll))}, 99.0 + poll)
        demand.polled("x", catalog)
    offer(demand.offers, 5 * WINDOW, at=200)
    assert demand.wanted(201) == {"a": pytest.approx(0.5)}


def test_the_cost_outlasts_the_last_replica():
    demand, _ = measured([(PLAIN, 0.1)])
    demand.follow({})
    offer(demand.offers, 30 * WINDOW, target=("a", ""), rows=UNREAD)
    assert demand.wanted(101) == {"": 0, "a": pytest.approx(3)}


def test_one_request_asks_for_a_triton_until_it_comes_or_for_a_quarter_of_an_hour():
    demand, catalog = Demand(lambda _: Rules()), Catalog()
    demand.wake("", 100)
    demand.follow({"x": catalog})  # it has yet to load its models
    assert [demand.wanted(at) for at in (990, 1010)] == [{"": SOME}, {"": 0}]
    demand.wake("", 2000)
    catalog.change_models({PLAIN.key: PLAIN})
    demand.follow({"x": catalog})
    assert demand.wanted(2001) == {"a": 0}
