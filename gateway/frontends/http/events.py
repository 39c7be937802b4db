"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic

import orjson

from gateway.admission.budget import TINY
from gateway.errors import GatewayError
from gateway.frontends.http.exchange import HttpExchange
from gateway.frontends.http.headers import Headers
from gateway.pipeline.codec import Encoded

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)

Download = Callable[[Awaitable[None], int], Awaitable[None]]


class EventStream:
    """With `named`, as on /infer, the stream ends with a `done` or an `error` event.

    Without it, as in Triton's generate_stream, events have no names and nothing marks the end.
    `download` runs each write of a response, and may give up on a slow reader.
    """

    def __init__(self, exchange: HttpExchange, named: bool, download: Download) -> None:
        self._download = download
        self._exchange = exchange
        self._named = named
        self._heartbeat = exchange.settings.heartbeat_ms / 1000
        self._written_at = 0.0
        self._in_event = False

    async def run(self, first: Encoded | None, rest: AsyncIterator[Encoded], more: Headers) -> None:
        await self._exchange.start(200, [*_HEADERS, *more])
        heartbeats = asyncio.create_task(self._send_heartbeats())
        count, response = 0, first
        try:
            while response:
                await self._download(self._write_event(response), response.size)
                count, response = count + 1, await anext(rest, None)
        finally:
            heartbeats.cancel()
        done = b"event: done\ndata: %b\n\n" % orjson.dumps({"responses": count})
        await self._exchange.write(done if self._named else b"", more=False)

    async def fail(self, error: GatewayError) -> None:
        name = b"event: error\n" if self._named else b""
        body = self._exchange.error_body(error)
        await self._exchange.write(b"%bdata: %b\n\n" % (name, body), more=False)

    async def _write_event(self, response: Encoded) -> None:
        chunks = [b"data: ", *response.chunks, b"\n\n"]
        if response.size <= TINY:
            await self._write(b"".join(chunks))
            return
        self._in_event = True
        await self._exchange.write_all(chunks)
        self._in_event, self._written_at = False, monotonic()

    async def _write(self, data: bytes) -> None:
        self._written_at = monotonic()
        await self._exchange.write(data)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(max(self._written_at + self._heartbeat - monotonic(), 0.001))
            if self._in_event:  # a comment would land inside it
                self._written_at = monotonic()
            elif monotonic() - self._written_at >= self._heartbeat:
                await self._write(b": heartbeat\n\n")
