"""The connection between a worker and the coordinator, with both ends in this process."""

import asyncio
import os
import socket

import pytest

from gateway.runtime import messages, rendezvous
from gateway.runtime.board import Table
from gateway.runtime.hub import Hub
from gateway.runtime.link import Link
from gateway.runtime.messages import Handlers, Method, Peer, PeerLost
from gateway.runtime.shared_numbers import new_table

ROWS, PUT = Table("rows"), Method("put")


@pytest.fixture
async def ends():
    name, table = rendezvous.private_name(), new_table()
    with rendezvous.listen(name) as listener:
        hub, link = Hub(listener, table), Link(name)
        yield hub, link
        await link.close()
        await hub.deserted.wait()
        await hub._background.close()  # a real one ends with its process
    os.close(table)
    os.close(link.table)


async def test_an_answer_never_overtakes_the_changes_that_it_has_caused(ends):
    hub, link = ends

    async def put(row):
        hub.board.put(ROWS, "m", row, urgent=False)

    hub.handlers.add(PUT, put)
    hub.open()
    await link.join()
    for row in ("loaded", None, "loaded again"):
        await link.ask(PUT, row)
        assert link.board[ROWS].get("m") == row


async def test_a_peer_that_reads_nothing_is_cut_off_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(messages, "_MAX_UNREAD", 2**20)
    (ours, unread), peer = socket.socketpair(), Peer(Handlers())
    with unread:
        await asyncio.get_running_loop().create_unix_connection(lambda: peer, sock=ours)
        asking, sent = asyncio.create_task(peer.ask(PUT, "row")), 0
        while sent < 2**23 and not peer.closed.done():
            peer.tell(PUT, bytes(2**16))
            sent += 2**16
            await asyncio.sleep(0)
    with pytest.raises(PeerLost):
        await asking
    assert 2**20 < sent < 2**22
