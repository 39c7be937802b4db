"""One connection in this process, for what a test from outside cannot time or cause."""

import asyncio
import contextlib
import json
import random
import re
import socket

import pytest
import uvloop

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.server import parsing
from gateway.server.connection import Connection, Site
from tests.support.tls import tls_contexts

GET = b"GET / HTTP/1.1\r\n\r\n"
DATA = b"a\r\n\r\n0\r\n\r\n" + GET  # it looks like the end of a request, and like another one
SIZED = b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b"
CHUNKED = (
    b"POST %b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n00%x;a=b\r\n%b\r\n0\r\nA: b\r\n\r\n"
)


async def echo(exchange):
    body = b""
    while exchange.path != "/unread" and not exchange.body_read:
        body += (await exchange.receive())["body"]
    if writing := exchange.reply(200, [], [b"<%b>" % body]):
        await writing


@contextlib.asynccontextmanager
async def connected(serve, tls=False):
    site = Site(serve, {}, LiveSettings(Settings()))
    ours, theirs = socket.socketpair()
    loop = asyncio.get_running_loop()
    server, client = tls_contexts() if tls else (None, None)
    connection = Connection(site)
    _, (reader, writer) = await asyncio.gather(
        loop.connect_accepted_socket(lambda: connection, ours, ssl=server),
        asyncio.open_connection(sock=theirs, ssl=client, server_hostname=client and "t"),
    )
    try:
        async with asyncio.timeout(60):
            yield connection, reader, writer
    finally:
        writer.transport.abort()
        connection.transport.abort()
        await asyncio.gather(connection.lost.wait(), *site.requests)


async def all_replies(serve, *pieces):
    async with connected(serve) as (_, reader, writer):
        for piece in pieces:
            writer.write(piece)
            for _ in range(4):  # turns of the loop, so that each piece is a read of its own
                await asyncio.sleep(0)
        return await reader.read()


def bodies(replies):
    return re.findall(rb"<(.*?)>", replies, re.DOTALL)


@pytest.mark.parametrize("step", [1, 2, 3, 5, 1000])
def test_requests_keep_their_bounds_wherever_the_reads_end(step):
    stream = b"".join(
        form % (path, len(DATA), DATA) for path in (b"/", b"/unread") for form in (SIZED, CHUNKED)
    )
    stream += b"\r\n" + GET + b"GET / HTTP/1.0\r\n\r\n"
    for first in range(1, min(step, len(stream)) + 1):
        rest = [stream[at : at + step] for at in range(first, len(stream), step)]
        replies = uvloop.run(all_replies(echo, stream[:first], *rest))
        assert bodies(replies) == [DATA, DATA, b"", b"", b"", b""]


def test_requests_with_the_same_head_share_nothing_else():
    async def serve(exchange):
        seen.append((exchange.request_id, len(exchange.lines), len(exchange.headers)))
        exchange.scope["headers"].append((b"a", b"b"))
        exchange.headers.clear()
        await echo(exchange)

    seen, sent = [], [b"one", b"two", b"six", b"ten"]
    forms = SIZED, SIZED, CHUNKED, CHUNKED
    stream = b"".join(form % (b"/", 3, data) for form, data in zip(forms, sent, strict=True))
    assert bodies(uvloop.run(all_replies(serve, stream + b"GET / HTTP/1.0\r\n\r\n")))[:4] == sent
    assert len({id for id, *_ in seen}) == 5
    assert [counts for _, *counts in seen[:4]] == [[1, 1]] * 4


def test_only_whole_and_valid_heads_are_remembered():
    start, end = b"GET / HTTP/1.0\r\n", b"Of: a head\r\n\r\n"
    assert uvloop.run(all_replies(echo, start, end)).startswith(b"HTTP/1.1 200 ")
    for bad in [end, b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n"] * 2:
        assert uvloop.run(all_replies(echo, bad)).startswith(b"HTTP/1.1 400 ")


def test_the_remembered_heads_are_few_and_short():
    short = b"".join(b"GET /%d HTTP/1.1\r\n\r\n" % number for number in range(1000))
    long = b"GET /%b HTTP/1.0\r\n\r\n" % (b"a" * 2000)
    assert len(bodies(uvloop.run(all_replies(echo, short + long)))) == 1001
    assert 0 < len(parsing.known_heads) <= 256 and long not in parsing.known_heads


def test_a_body_may_come_in_chunks_of_one_byte():
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in DATA * 1000)
    head = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    stream = b"%b%b0\r\n\r\nGET / HTTP/1.0\r\n\r\n" % (head, chunks)
    assert bodies(uvloop.run(all_replies(echo, stream))) == [DATA * 1000, b""]


@pytest.mark.parametrize("tls", [False, True])
def test_long_bodies_are_filled_read_in_chunks_or_skipped(tls):
    data = random.Random(0).randbytes(1_500_000).hex().encode()

    async def serve(exchange):
        if exchange.path != "/fill":
            return await echo(exchange)
        space = memoryview(bytearray(len(data)))
        await exchange.fill(space, lambda _: None)
        return await exchange.reply(200, [], [b"<", space, b">"])

    async def run():
        async with connected(serve, tls) as (_, reader, writer):
            for form, path in [(SIZED, b"/unread"), (SIZED, b"/fill"), (CHUNKED, b"/")] * 2:
                writer.write(form % (path, len(data), data))
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            return await reader.read()

    assert bodies(uvloop.run(run())) == [b"", data, data, b"", data, data, b""]


@pytest.mark.parametrize("tls", [False, True])
def test_a_caller_that_sends_and_never_reads_is_made_to_wait(tls):
    served = []

    async def serve(exchange):
        served.append(exchange)
        if writing := exchange.reply(200, [], [bytes(10_000)]):
            await writing

    async def run():
        async with connected(serve, tls) as (connection, _, writer):
            writer.write(GET * 200_000)
            for _ in range(5000):
                await asyncio.sleep(0)
            assert 0 < len(served) < 1000
            assert len(connection.input) <= 128 * 1024
            connection.reset()
            await connection.lost.wait()
            assert (connection.socket.fileno(), connection.unread()) == (-1, 0)

    uvloop.run(run())


def test_a_shutdown_answers_the_requests_that_wait_behind_the_running_one():
    async def run():
        async def serve(exchange):
            connection.draining = True
            connection.shut_down()
            await echo(exchange)

        async with connected(serve) as (connection, reader, writer):
            writer.write(GET * 3)
            return await reader.read()

    replies = uvloop.run(run()).split(b"HTTP/1.1 200")[1:]
    assert [b"connection: close" in reply for reply in replies] == [False, False, True]


@pytest.mark.parametrize("cut", [3, 30, -5])
def test_half_a_request_and_then_no_more_is_no_fault(cut, caplog):
    async def run():
        async with connected(echo) as (_, reader, writer):
            writer.write((SIZED % (b"/", len(DATA), DATA))[:cut])
            writer.write_eof()
            return await reader.read()

    assert (uvloop.run(run()), caplog.records) == (b"", [])


async def fails(exchange):
    raise KeyError("secret")


async def breaks_a_header(exchange):
    exchange.reply(200, [(b"a", b"b\r\nsecret: c")], [b""])


@pytest.mark.parametrize("serve", [fails, breaks_a_header])
def test_a_bug_gives_one_plain_500(serve):
    head, body = uvloop.run(all_replies(serve, GET * 2)).split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 500 ") and b"secret" not in head + body
    assert json.loads(body)["code"] == "internal"


def test_a_reply_that_breaks_off_does_not_look_whole():
    async def serve(exchange):
        await exchange.start(200, [])
        await exchange.write(b"half")
        raise KeyError

    assert uvloop.run(all_replies(serve, GET * 2)).endswith(b"\r\n\r\n4\r\nhalf\r\n")
