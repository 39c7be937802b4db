"""One gateway makes room at a time, or two could each take the last free place."""

import asyncio
import contextlib

from gateway.loading.fleet import Fleet
from gateway.loading.ledger import Ledger
from gateway.runtime.board import Board
from gateway.store.documents import open_store
from gateway.triton.published import REPLICAS
from tests.support.settings import load_settings
from tests.support.stores import new_store


@contextlib.asynccontextmanager
async def gateway(place):
    (board := Board()).put(REPLICAS, "127.0.0.1:8001", "only its address is read")
    store = open_store(load_settings({"store": place.setting})[0].store, board)
    async with contextlib.aclosing(store):
        fleet = Fleet(store, board, Ledger(board))
        await fleet.catch_up()
        yield fleet


async def test_a_gateway_waits_until_its_peer_has_made_room(tmp_path):
    order = []

    async def make_room(fleet):
        async with fleet.room_lock():
            order.append("second")

    with new_store(tmp_path) as place:
        async with gateway(place) as first, gateway(place) as second:
            async with first.room_lock():
                waiting = asyncio.create_task(make_room(second))
                for _ in range(5):
                    await second.catch_up()
                order.append("first")
            await waiting
            assert first.peers and second.peers
    assert order == ["first", "second"]
