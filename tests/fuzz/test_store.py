"""A damaged document in the store is used, or the store counts as away. Nothing else is raised."""

import contextlib
import json
import math
import os
import random
from datetime import datetime
from pathlib import Path

import orjson
import pytest

from gateway.config.rollout import Rollout
from gateway.loading.ledger import Ledger
from gateway.loading.peers import Peers, Row, replica_id
from gateway.loading.words import WORDS, Words
from gateway.rollouts import document, figures, words
from gateway.rollouts.member import Member
from gateway.rollouts.tally import Side, Tally
from gateway.runtime.board import Board
from gateway.store.backend import StoreAway
from gateway.store.documents import open_store
from tests.support.damage import ROUNDS, SPLINTERS, damage, refusals, rewrite, splice, swap_a_value

STORED = Path(__file__).parents[1] / "compatibility/stored/store-1"
IN_STORES = [*SPLINTERS, b"0", b"100", b"999", b"1e308", b"9" * 400, b'{"99999": 1}', b'{"1": -1}']


async def test_damaged_words(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, valid, used = random.Random(0), (STORED / "loads.json").read_bytes(), 0
    async with contextlib.aclosing(open_store(tmp_path, Board(), quiet=True)) as store:
        for _ in range(rounds := ROUNDS // 10):
            rewrite(tmp_path / "loads.json", content := damage(valid, rng, IN_STORES))
            own = Words(store, board := Board(), Ledger(board))
            own.say("own", True)
            try:
                await own.exchange(store)
            except StoreAway as error:
                assert "loads.json" in str(error), content
                assert (tmp_path / "loads.json").read_bytes() == content
            else:
                used += 1
                assert board[WORDS]["own"].wanted
                assert json.loads((tmp_path / "loads.json").read_bytes())["data"]["own"]["wanted"]
    assert 0 < used < rounds / 2


@pytest.mark.parametrize("attempt", [1, 2])
def test_damaged_rollouts(attempt):
    class Damaged(Exception):
        pass

    def read(content):
        try:
            stored = document.parse("price", json.loads(content))
        except ValueError:
            raise Damaged from None
        member = Member("new", rollout)
        for _ in range(2):
            member.begin_exchange(1)
            member.change(stored, True, now)
            stored = document.parse("price", document.dump(stored))
            member.end_exchange(stored.rollouts[rollout.key])
            standing = member.standing
            assert 0 <= standing.weight <= 100
            shown = figures.of_sides(rollout, standing), figures.of_shadows(standing)
            texts = words.headline(standing), words.waits_for(rollout, standing, now)
            json.dumps([shown, texts], allow_nan=False)
            orjson.dumps([shown, texts, standing.reason, datetime.fromtimestamp(standing.since)])
            member.add(standing.stage, Tally(Side(200, 0, {156: 200}), Side(200, 1)), now)

    def damaged():
        if rng.random() < 0.2:
            return splice(valid, rng, IN_STORES)
        # Most values lie deep, where a swap from the top would seldom get.
        standing = json.loads(valid)["rollouts"][rollout.key]["standing"]
        whole = json.dumps(standing).encode()
        return valid.replace(whole, swap_a_value(standing, rng, IN_STORES))

    rollout = Rollout.model_validate({"from": "old", "to": "new", "attempt": attempt})
    sample = json.loads((STORED / f"{document.document_name('price')}.json").read_bytes())
    rng, valid, now = random.Random(attempt), json.dumps(sample["data"]).encode(), 1_800_000_400.0
    read(valid)
    assert 0.3 < refusals(read, (damaged() for _ in range(ROUNDS // 5)), Damaged) < 1


def test_damaged_rows_of_other_gateways():
    def read(content):
        peers = Peers("me")
        for now in (1.0, 2.0):
            peers.see(json.loads(content), [replica], now)
        assert peers.gone(1.5) == json.loads(content).keys() - {"me"}  # a row that stands still
        counts = [count for each in peers.calls(replica).values() for count in each]
        assert all(map(math.isfinite, [peers.used_at("m"), *peers.questions().values(), *counts]))
        seen.add(bool(peers))

    replica, rng, seen = "127.0.0.1:1", random.Random(0), set()
    row = Row(at=5, replicas=[replica], asked_at=4, answers={"me": 3}, used_at={"m": 5})
    row.loading, row.calls = [(replica, "m")], {replica_id(replica): {"m": (2, 1)}}
    for _ in range(ROUNDS // 3):
        content = swap_a_value({"other": json.loads(row.model_dump_json())}, rng, IN_STORES)
        with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):  # the store's to refuse
            read(content)
    assert seen == {True, False}
