"""One request of `serve` and its reply, straight on the socket."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from email.utils import formatdate
from http.client import responses
from typing import Any

from starlette.types import Message, Scope

from gateway.errors import GatewayError
from gateway.frontends.http.exchange import WRITE_BYTES, HttpExchange
from gateway.frontends.http.headers import Headers
from gateway.server.parsing import Chunks, Head
from gateway.server.wire import Wire
from gateway.tensors.tensor import Buffer

_CLOSE = (b"connection", b"close")


@functools.lru_cache(64)
def _first_lines(status: int, second: int) -> bytes:
    date = formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\ndate: {date}".encode()


class SocketExchange(HttpExchange):
    head_sent = in_chunks = answered = False

    def __init__(self, wire: Wire, state: dict[str, Any], head: Head) -> None:
        HttpExchange.__init__(self, head.lines.copy())  # middleware may change them
        self._wire, self.state, self.peer = wire, state, wire.peer
        self.method, self.http_version, self.keep_alive = head.method, head.version, head.keep_alive
        self.path, self._raw_path, self.query_string = head.path, head.raw_path, head.query
        self._left, self.can_fill = head.length, head.length > 0
        self._chunks = Chunks() if head.chunked else None
        self.complete = not (head.length or head.chunked)  # all of the body has been taken

    @functools.cached_property
    def scope(self) -> Scope:  # type: ignore[override]
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": self.http_version,
            "method": self.method,
            "scheme": "https" if self._wire.secure else "http",
            "client": self.peer or None,
            "path": self.path,
            "raw_path": self._raw_path,
            "query_string": self.query_string,
            "headers": self.lines,
            "state": dict(self.state),
        }

    def whole_body(self) -> bytes | None:
        return self._take() if 0 < self._left <= len(self._wire.input) else None

    async def receive(self) -> Message:
        if self.complete and self.body_read:
            await self._wire.lost.wait()
            return {"type": "http.disconnect"}
        while not (self.complete or self._wire.input):
            await self._more()
        body = await self._next_chunks(self._chunks) if self._chunks else self._take()
        self.body_read = self.complete
        return {"type": "http.request", "body": body, "more_body": not self.complete}

    async def fill(self, space: memoryview, on_progress: Callable[[int], None]) -> None:
        wire, first = self._wire, self._take()
        space[: len(first)] = first
        on_progress(len(first))
        wire.space = space[len(first) :]
        try:
            while self._left:
                await self._more()
                on_progress(self._left - len(wire.space))
                self._left = len(wire.space)
        finally:
            self._left, self.complete, wire.space = len(wire.space), not wire.space, None

    async def skip_body(self) -> None:
        await self._wire.skip(self._left)
        while self._chunks and not self.complete:
            await self.receive()

    def _take(self) -> bytes:
        piece = self._wire.take(self._left)
        self._left -= len(piece)
        self.complete = not self._left
        return piece

    async def _next_chunks(self, chunks: Chunks) -> bytes:
        try:
            data = chunks.read(self._wire)
        except GatewayError:
            self.keep_alive = False
            raise
        self.complete = chunks.done
        if self._wire.input:
            await asyncio.sleep(0)  # or a body of tiny chunks would hold up the event loop
        return data

    def _more(self) -> Awaitable[None]:
        if not self.head_sent and self._expects_continue():
            del self.headers[b"expect"]
            self._wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return self._wire.more()

    def _expects_continue(self) -> bool:
        return self.header(b"expect").lower() == "100-continue" and self.http_version == "1.1"

    def on_hang_up(self, notify: Callable[[], None] | None) -> None:
        self._wire.on_hang_up = notify
        if notify and self._wire.lost.is_set():
            notify()

    def reply(
        self, status: int, headers: Headers, chunks: Sequence[Buffer]
    ) -> Awaitable[None] | None:
        size = sum(map(len, chunks))
        if size > WRITE_BYTES or self.intercepted or self.method == "HEAD":
            return super().reply(status, headers, chunks)
        headers += (b"content-length", b"%d" % size), (b"x-request-id", self.request_id.encode())
        self._wire.write(self._head(status, headers), *chunks)
        self.started = self.answered = True
        return None if self._wire.writable.is_set() else self._wait_for_reader(size)

    async def _wait_for_reader(self, written: int) -> None:
        self.written += written
        await self._wire.writable.wait()

    async def send(self, message: Message) -> None:
        await self._wire.writable.wait()
        if message["type"] == "http.response.start":
            status, headers = message["status"], list(message["headers"])
            has_body = self.method != "HEAD" and status not in (204, 304)
            if has_body and b"content-length" not in dict(headers):
                # HTTP/1.0 can mark the end only by closing.
                self.in_chunks = self.http_version == "1.1"
                self.keep_alive &= self.in_chunks
                headers += [(b"transfer-encoding", b"chunked")] * self.in_chunks
            self.keep_alive &= _CLOSE not in headers
            self._wire.write(self._head(status, [line for line in headers if line != _CLOSE]))
            return
        data, more = message.get("body", b""), message.get("more_body", False)
        if self.in_chunks:
            chunk = (b"%x\r\n" % len(data), data, b"\r\n") if data else ()
            self._wire.write(*chunk, b"" if more else b"0\r\n\r\n")
        elif self.method != "HEAD":
            self._wire.write(data)
        self.answered = not more

    def _head(self, status: int, headers: Headers) -> bytes:
        if self._wire.draining and not (self.complete and self._wire.input):
            self.keep_alive = False  # no request waits behind this one
        if not self.complete and self._expects_continue():
            self.keep_alive = False  # what comes next may be the body, or else another request
        if not self.keep_alive:
            headers.append(_CLOSE)
        elif self.http_version == "1.0":
            headers.append((b"connection", b"keep-alive"))
        first = _first_lines(status, int(time.time()))
        head = b"\r\n".join([first, *map(b": ".join, headers), b"\r\n"])
        if not head.count(b"\n") == head.count(b"\r") == len(headers) + 3:
            raise ValueError("a header of the reply holds a line break")
        self.head_sent = True
        return head

    def unread(self) -> int:
        return self._wire.unread()

    def abort(self) -> bool:
        self._wire.reset()
        return True
