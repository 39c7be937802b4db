"""Gateways that share a store's document, with no I/O."""

import copy
import json
from pathlib import Path

from gateway.rollouts import document
from gateway.rollouts.document import Stored
from gateway.rollouts.figures import of_shadows, of_sides
from gateway.rollouts.judge import Cause
from gateway.rollouts.member import Member
from gateway.rollouts.standing import State
from gateway.rollouts.tally import Side, Tally
from tests.rollouts.simulation import DEFAULTS, exchange

AGAIN = DEFAULTS.model_copy(update={"attempt": 2})


def good(count):
    return Tally(Side(5 * count), Side(count), compared=count)


def broken():
    return Tally(Side(100), Side(20, 20))


def joined(*gateways, rollout=DEFAULTS):
    stored, members = Stored("price"), [Member(each, rollout) for each in gateways]
    for member in members:
        exchange(member, stored, 0)
    return stored, *members


def test_quiet_gateways_add_up_to_a_stage():
    stored, *members = joined("a", "b", "c", "d")
    for member in members:
        member.add(0, good(50), 300)
        exchange(member, stored, 300)
    assert [member.known.weight for member in members] == [0, 0, 0, 5]
    members[0].add(0, good(50), 301)  # of the stage that has ended
    exchange(members[0], stored, 301, 2)
    assert members[0].known == members[3].known and not members[0].standing.tally


def test_a_write_whose_answer_is_lost_counts_once():
    stored, member = joined("a")
    member.add(0, good(7), 1)
    member.begin_exchange(1)
    member.change(stored, True, 1)
    member.add(0, good(3), 2)
    for number in (2, 3):
        exchange(member, stored, 2, number)
    assert member.known.tally.compared == 10
    successor = Member("a", DEFAULTS, member.known)
    successor.add(0, good(1), 3)
    exchange(successor, stored, 3, 4)
    assert successor.known.tally.compared == 11


def test_with_no_store_a_gateway_rolls_back_but_does_not_advance():
    stored, member, other = joined("a", "b")
    member.add(0, good(1000), 1000)
    assert member.known.state is State.SHADOWING
    member.add(0, broken(), 1001)
    assert member.known.state is State.ROLLED_BACK
    other.add(0, good(200), 1002)
    exchange(other, stored, 1002)
    assert other.known.weight == 5
    exchange(member, stored, 1003)
    exchange(other, stored, 1003)
    assert (other.known.cause, other.known.weight) == (Cause.ERRORS, 0)


def test_a_rollback_during_an_exchange_stands():
    stored, member = joined("a")
    member.change(stored, True, 1)
    member.add(0, broken(), 1)
    member.end_exchange(stored.rollouts[DEFAULTS.key])
    assert member.known.state is State.ROLLED_BACK


def test_an_emptied_store_learns_the_verdict_again():
    _, member = joined("a")
    member.add(0, broken(), 1)
    stored, newcomer = joined("b")
    for each in (member, newcomer):
        exchange(each, stored, 2)
    assert member.known.state is newcomer.known.state is State.ROLLED_BACK


def test_two_configs_share_the_document_until_no_gateway_has_the_old_one():
    stored, first, second = joined("a", "b")
    first.add(0, broken(), 1)
    exchange(first, stored, 1)
    exchange(updated := Member("a", AGAIN), stored, 2)
    exchange(second, stored, 3)
    assert (updated.known.state, second.known.state) == (State.SHADOWING, State.ROLLED_BACK)
    exchange(Member("b", AGAIN), stored, 4)
    assert list(stored.rollouts) == [AGAIN.key]


def test_a_verdict_outlasts_a_long_time_with_no_gateway():
    stored, member = joined("a")
    member.add(0, broken(), 1)
    exchange(member, stored, 1)
    exchange(later := Member("b", DEFAULTS), stored, 10**7)
    assert (later.known.state, later.gateways) == (State.ROLLED_BACK, 1)


def test_the_stored_sample_opens():
    """Never change the sample: add another."""
    folder = Path(__file__).parents[1] / "compatibility/stored/store-1"
    sample = json.loads((folder / f"{document.document_name('price')}.json").read_text())
    stored = document.parse("price", sample["data"])
    assert document.parse("price", document.dump(stored)) == stored
    found = []
    for rollout in (DEFAULTS, AGAIN):
        exchange(member := Member("new", rollout), copy.deepcopy(stored), 1_800_000_400)
        found.append(member.known)
    assert (found[0].state, found[0].cause) == (State.ROLLED_BACK, Cause.DISAGREEMENT)
    assert of_shadows(found[0])["disagreeing_requests"] == ["order-7"]
    assert (found[1].state, found[1].weight) == (State.STEPPING, 5)
    assert of_sides(AGAIN, found[1])["to"] == {
        "requests": 4,
        "errors": 1,
        "p50_ms": 20.21,
        "p95_ms": 20.21,
    }
