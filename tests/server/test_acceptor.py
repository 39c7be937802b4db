"""The last moment before a worker closes its sockets, which a test from outside cannot hit."""

import asyncio
import socket

import pytest
import uvicorn
import uvloop
from starlette.responses import PlainTextResponse
from uvicorn.server import ServerState

from gateway.server.acceptor import Acceptor
from gateway.server.connection import Connection
from gateway.server.socket_reader import SocketReader


async def what_a_last_caller_reads(request, at_anothers_socket):
    config = uvicorn.Config(PlainTextResponse("served"), log_config=None, ws="none")
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.create_connection((other if at_anothers_socket else own).getsockname()) as caller,
    ):
        other.setblocking(False)  # its worker has been up
        caller.settimeout(30)
        acceptor = Acceptor(
            own, [other], lambda: SocketReader(Connection(config, ServerState(), {})), None
        )
        acceptor.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        caller.sendall(request)
        with caller.makefile("rb") as reply:
            return await asyncio.to_thread(reply.read)


@pytest.mark.parametrize("at_anothers_socket", [False, True])
def test_a_last_caller_is_answered_and_then_let_go(at_anothers_socket, monkeypatch):
    monkeypatch.setattr("gateway.server.connection._SHUTDOWN_GRACE", 60)
    request = b"GET / HTTP/1.1\r\nHost: t\r\n\r\n"
    reply = uvloop.run(what_a_last_caller_reads(request, at_anothers_socket))
    assert reply.endswith(b"served")
    assert b"connection: close" in reply


def test_a_silent_last_caller_does_not_hold_up_the_shutdown():
    assert uvloop.run(what_a_last_caller_reads(b"", False)) == b""
