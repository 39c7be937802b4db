"""A reply's writes are held back and sent together, and closing the connection loses none."""

import asyncio
import socket

import pytest
import uvloop

from gateway.server.cork import CorkedTransport


@pytest.mark.parametrize("end", ["uncork", "close"])
def test_held_writes_arrive_together_and_in_order(end):
    async def run(ours, theirs):
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, ours)
        writes = CorkedTransport(transport)
        writes.write(b"before")
        assert await loop.sock_recv(theirs, 100) == b"before"

        writes.cork()
        writes.write(b"head ")
        writes.write(memoryview(b"body"))
        await asyncio.sleep(0)
        with pytest.raises(BlockingIOError):
            theirs.recv(100)
        getattr(writes, end)()
        assert await loop.sock_recv(theirs, 100) == b"head body"
        assert writes.is_closing() == (end == "close")
        transport.close()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        uvloop.run(asyncio.wait_for(run(ours, theirs), 10))
