"""How gateways' words and rows combine. No I/O."""

import socket

from hypothesis import given
from hypothesis import strategies as st

from gateway.loading.activity import OwnCalls
from gateway.loading.peers import Peers, Row, replica_id
from gateway.loading.words import MAX_WORDS, Word, latest
from tests.support.shared import new_numbers

WORDS = st.dictionaries(
    st.sampled_from("abc"), st.builds(Word, st.integers(0, 2), st.none() | st.booleans())
)


@given(WORDS, WORDS, WORDS)
def test_words_combine_to_the_same_in_any_order(a, b, c):
    assert latest(latest(a, b), c) == latest(a, latest(c, b)) == latest(latest(c, a), latest(b, a))
    assert all(latest(a, b)[name].at >= word.at for name, word in [*a.items(), *b.items()])


def test_past_the_limit_words_that_were_taken_back_go_first_and_then_the_oldest():
    full = {str(n): Word(n, True) for n in range(MAX_WORDS - 1)} | {"back": Word(1e9, None)}
    kept = latest(full, {"x": Word(1e9, False), "y": Word(1e9, True)})
    assert len(kept) == MAX_WORDS and full.keys() - kept.keys() == {"back", "0"}


def seen(peers, now, **rows):
    peers.see({name: Row(**row).model_dump() for name, row in rows.items()}, ["10.0.0.1:1"], now)
    return peers


def test_only_a_gateway_that_shares_a_replica_is_a_peer():
    busy = {"at": 5, "used_at": {"m": 5}, "has_room_lock": True}
    peers = seen(Peers("me"), 0, me=busy | {"replicas": ["10.0.0.1:1"]}, far=busy)
    assert not (peers or peers.have_work("m") or peers.have_room_lock())
    seen(peers, 0, near=busy | {"replicas": ["10.0.0.1:1", "10.0.0.2:1"]})
    assert peers.have_work("m") and peers.have_room_lock() and not peers.have_work("other")


def test_sidecars_on_other_hosts_are_other_replicas(monkeypatch):
    addresses = "127.0.0.1:8001", "[::1]:8001", "10.0.0.1:8001"
    here = set(map(replica_id, addresses))
    monkeypatch.setattr(socket, "gethostname", lambda: "another pod")
    assert here & set(map(replica_id, addresses)) == {"10.0.0.1:8001"}


def test_times_are_read_on_the_readers_own_clock_and_a_still_row_expires():
    row = {"at": 9000, "replicas": ["10.0.0.1:1"], "used_at": {"m": 8997}}
    peers = seen(seen(Peers("me"), 100, a=row), 104, a=row)
    assert (peers.used_at("m"), peers.used_at("other"), peers.have_work("m")) == (97, 0, False)
    assert peers.gone(before=101) == {"a"} and not peers.gone(before=100)
    assert not seen(peers, 105, a=row | {"at": 9005}).gone(before=101)


def test_a_question_is_answered_once_every_peer_has_seen_it():
    def row(answer):
        return {"at": answer, "replicas": ["10.0.0.1:1"], "answers": {"me": answer}}

    assert not seen(Peers("me"), 0, a=row(7), b=row(6)).have_answered(7)
    assert seen(Peers("me"), 0, a=row(7), b=row(8)).have_answered(7)


def test_a_peers_calls_still_count_once_it_has_seen_the_model_leave():
    def row(at, **calls):
        return {"at": at, "replicas": ["10.0.0.1:1"], "calls": {"10.0.0.1:1": calls}}

    peers = seen(Peers("me"), 0, a=row(1, m=(5, 4)), b=row(1, m=(1, 1)))
    seen(peers, 1, a=row(2, n=(1, 0)), b=row(2, m=(2, 2)))
    assert peers.calls("10.0.0.1:1") == {"m": (7, 6), "n": (1, 0)}


def test_a_damaged_row_claims_nothing_and_expires():
    peers = Peers("me")
    peers.see({"a": {"replicas": 3}, "b": None}, ["10.0.0.1:1"], 0)
    assert not peers and peers.gone(before=1) == {"a", "b"}


def test_the_peers_calls_are_no_other_clients_even_when_a_peer_leaves():
    calls = OwnCalls(new_numbers(), "replica", "m")
    calls.begin()
    assert calls.explain(6, 0, of_peers=(5, 5))
    assert not calls.explain(3, 0, of_peers=(7, 7))
    assert calls.explain(0, 0, of_peers=(0, 0))
    assert not calls.explain(1, 0, of_peers=(0, 0))
