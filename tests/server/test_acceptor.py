"""The last moment before a worker closes its sockets, which a test from outside cannot hit."""

import asyncio
import socket

import pytest
import uvloop

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.server.acceptor import Acceptor
from gateway.server.connection import Connection, Site
from tests.support.tls import tls_contexts


async def serve(exchange):
    exchange.reply(200, [], [b"served"])


async def what_a_last_caller_reads(request, at_anothers_socket, tls=False):
    server, client = tls_contexts() if tls else (None, None)
    site = Site(serve, {}, LiveSettings(Settings()), draining=True)
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.create_connection((other if at_anothers_socket else own).getsockname()) as caller,
    ):
        other.setblocking(False)  # its worker has been up
        caller.settimeout(30)
        acceptor = Acceptor(own, [other], lambda: Connection(site), server)
        acceptor.close()

        def call():
            with client.wrap_socket(caller, server_hostname="t") if tls else caller as connection:
                connection.sendall(request)
                with connection.makefile("rb") as reply:
                    return reply.read()

        accepting = asyncio.all_tasks() - {asyncio.current_task()}
        return (await asyncio.gather(asyncio.to_thread(call), *accepting))[0]


@pytest.mark.parametrize("at_anothers_socket", [False, True])
def test_a_last_caller_is_answered_and_then_let_go(at_anothers_socket, monkeypatch):
    monkeypatch.setattr("gateway.server.connection._SHUTDOWN_GRACE", 60)
    request = b"GET / HTTP/1.1\r\nHost: t\r\n\r\n"
    reply = uvloop.run(what_a_last_caller_reads(request, at_anothers_socket))
    assert reply.endswith(b"served")
    assert b"connection: close" in reply


@pytest.mark.parametrize("tls", [False, True])
def test_a_silent_last_caller_does_not_hold_up_the_shutdown(tls):
    assert uvloop.run(what_a_last_caller_reads(b"", False, tls)) == b""
