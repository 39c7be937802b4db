"""One HTTP request and its reply, straight on ASGI."""

import asyncio
import contextlib
import math
import os
import re
from collections.abc import Callable, Sequence
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from gateway.call import Call, Priority
from gateway.errors import GatewayError, InvalidRequest, quoted
from gateway.protocol import fields
from gateway.protocol.tensor import Buffer

Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")

ON_HANG_UP = "gateway.on_hang_up"  # an ASGI extension of `serve`, cheaper than a listening task

_TOKEN = re.compile(rb"[A-Za-z0-9][\w.:/+=@-]{0,127}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_PRIORITIES = {b"high": Priority.HIGH, b"normal": Priority.NORMAL, b"low": Priority.LOW}
_WRITE_BYTES = 1024 * 1024
_JOIN_BELOW = 64 * 1024
_LINGER = 5.0


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id", b"")
        self.request_id = given.decode() if _TOKEN.fullmatch(given) else os.urandom(16).hex()
        self.started = False
        self.body_begun = self.body_read = False

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1").strip()

    def count_header(self, name: str) -> int | None:
        text = self.header(name.lower().encode())
        if text and not (text.isascii() and text.isdigit() and len(text) < 20):
            raise InvalidRequest(f"{name} must be a count of bytes, not {quoted(text)}")
        return int(text) if text else None

    def query(self) -> list[tuple[str, str]]:
        text = self.scope["query_string"]
        return parse_qsl(text.decode(errors="replace"), keep_blank_values=True) if text else []

    def read_into(self, call: Call) -> None:
        """The headers that shape a call."""
        if b"x-timeout-ms" in self.headers:
            for name, value in self.scope["headers"]:  # a proxy may have added its own
                for stated in (
                    value.decode("latin-1").split(", ") if name == b"x-timeout-ms" else ()
                ):
                    call.state_timeout(fields.read_timeout(stated, "X-Timeout-Ms"))
        if word := self.headers.get(b"x-priority", b"").strip().lower():
            if word not in _PRIORITIES:
                given = quoted(self.header(b"x-priority"))
                raise InvalidRequest(f"X-Priority must be high, normal or low, not {given}")
            call.priority = _PRIORITIES[word]
        if _TRACEPARENT.fullmatch(parent := self.headers.get(b"traceparent", b"")):
            call.traceparent = parent.decode()

    def on_hang_up(self, notify: Callable[[], None]) -> Callable[[], object]:
        """For once the body has been read. Returns the way to stop watching."""
        if watch := self.scope.get("extensions", {}).get(ON_HANG_UP):
            watch(notify)
            return lambda: watch(None)

        async def listen() -> None:
            if (await self.receive())["type"] == "http.disconnect":
                notify()

        return asyncio.create_task(listen()).cancel

    async def start(self, status: int, headers: Headers) -> None:
        self.started = True
        headers.append((b"x-request-id", self.request_id.encode()))
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: Buffer, more: bool = True) -> None:
        await self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def reply(self, status: int, headers: Headers, chunks: Sequence[Buffer]) -> None:
        size = sum(map(len, chunks))
        await self.start(status, [*headers, (b"content-length", b"%d" % size)])
        if size < _JOIN_BELOW:
            await self.write(b"".join(chunks), more=False)
            return
        for chunk in chunks:
            for start in range(0, len(chunk), _WRITE_BYTES):
                await self.write(memoryview(chunk)[start : start + _WRITE_BYTES])
        await self.write(b"", more=False)

    async def refuse(self, error: GatewayError, headers: Headers | None = None) -> None:
        body = error.body(self.request_id)
        headers = [JSON, *(headers or ()), *error_headers(error)]
        closing = b"close" in self.headers.get(b"connection", b"").lower()
        waits_for_leave = b"expect" in self.headers and not self.body_begun
        if self.body_read or not (closing or waits_for_leave or error.status == 408):
            await self.reply(error.status, headers, [body])
            return
        length = (b"content-length", b"%d" % len(body))
        await self.start(error.status, [*headers, length, (b"connection", b"close")])
        await self.write(body)
        if not waits_for_leave and error.status != 408:
            # To close on unread bytes resets the connection, and the caller loses this reply.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER):
                    while (await self.receive()).get("more_body"):
                        pass
        await self.write(b"", more=False)


def error_headers(error: GatewayError) -> Headers:
    if error.status in (429, 503):
        return [(b"retry-after", b"%d" % max(math.ceil(error.retry_after), 1))]
    if error.status == 401:
        return [(b"www-authenticate", b"Bearer")]
    return []
