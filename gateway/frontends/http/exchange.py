"""One HTTP request and its reply, on plain ASGI."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from gateway.config.settings import Settings
from gateway.errors import GatewayError, InvalidRequest, quoted
from gateway.frontends.http.headers import Headers, RequestHeaders, error_headers
from gateway.tensors.tensor import Buffer

ErrorBody = Callable[[GatewayError, str], bytes]  # takes the request's id

JSON = (b"content-type", b"application/json")

ZERO_COPY = "gateway.zero_copy"

_WRITE_BYTES = 1024 * 1024
_SHORT_BYTES = 64 * 1024  # a connection buffers this much without making its writer wait
_LINGER = 5.0  # seconds for which the rest of a refused body is read


class Cork(Protocol):
    def cork(self) -> None:
        """Holds back what is written to the connection."""

    def uncork(self) -> None:
        """Sends all of that together."""


class ZeroCopyExtension(Protocol):
    """An ASGI extension that `serve` offers. Under other servers, plain ASGI does the same."""

    @property
    def writes(self) -> Cork: ...

    @property
    def uploading(self) -> bool:
        """Whether a long body is arriving, which `fill` can read."""

    async def fill(self, space: memoryview, on_progress: Callable[[int], None]) -> None:
        """Reads the whole body from the socket into `space`. Raises if the caller leaves."""

    def watch(self, on_hang_up: Callable[[], None] | None) -> None:
        """Reports a hang-up without the task that plain ASGI needs for it."""

    def unread(self) -> int:
        """The bytes that were written, and that the caller has yet to take."""

    def abort(self) -> None:
        """Resets the connection, and discards those bytes."""


class HttpExchange(RequestHeaders):
    error_format: ErrorBody | None = None  # where an API has its own

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        RequestHeaders.__init__(self, scope["headers"])
        self.settings = settings  # the one snapshot that this request sees
        self.scope = scope
        self.receive = receive
        self.send = send
        self.zero_copy: ZeroCopyExtension | None = scope.get("extensions", {}).get(ZERO_COPY)
        self.started = False
        self.written = 0  # bytes that `write_all` has handed to the server
        self.body_begun = self.body_read = False
        self._listener: asyncio.Task[None] | None = None

    def count_header(self, name: bytes) -> int | None:
        if name not in self.headers:
            return None
        text = self.headers[name].strip()
        if text and not (text.isdigit() and len(text) < 20):
            given = quoted(self.header(name))
            raise InvalidRequest(f"{name.decode().title()} must be a count of bytes, not {given}")
        return int(text) if text else None

    def query(self) -> list[tuple[str, str]]:
        text = self.scope["query_string"]
        return parse_qsl(text.decode(errors="replace"), keep_blank_values=True) if text else []

    def on_hang_up(self, notify: Callable[[], None] | None) -> None:
        """Calls `notify` if the caller leaves. Call it after the body is read; None cancels it."""
        if self.zero_copy:
            self.zero_copy.watch(notify)
        elif notify:
            self._listener = asyncio.create_task(self._listen(notify))
        elif self._listener:
            self._listener.cancel()

    async def _listen(self, notify: Callable[[], None]) -> None:
        if (await self.receive())["type"] == "http.disconnect":
            notify()

    def start(self, status: int, headers: Headers) -> Awaitable[None]:
        self.started = True
        headers.append((b"x-request-id", self.request_id.encode()))
        return self.send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, data: Buffer, more: bool = True) -> Awaitable[None]:
        return self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def write_all(self, chunks: Sequence[Buffer]) -> None:
        """Writes in pieces, and waits for the caller between them."""
        for chunk in chunks:
            for start in range(0, len(chunk), _WRITE_BYTES):
                piece = memoryview(chunk)[start : start + _WRITE_BYTES]
                # Another server cannot be made to let go of a view, which keeps the whole chunk.
                await self.write(piece if self.zero_copy else bytes(piece))
                self.written += len(piece)

    async def reply(self, status: int, headers: Headers, chunks: Sequence[Buffer]) -> None:
        size = sum(map(len, chunks))
        headers.append((b"content-length", b"%d" % size))
        short = len(chunks) == 1 and size <= _SHORT_BYTES
        writes = self.zero_copy.writes if self.zero_copy and size <= _WRITE_BYTES else None
        if writes:
            writes.cork()
        try:
            await self.start(status, headers)
            if short:
                await self.write(chunks[0], more=False)
                return
            await self.write_all(chunks)
        finally:
            if writes:
                writes.uncork()
        await self.write(b"", more=False)  # waits for a slow reader, whose bytes stay claimed

    def error_body(self, error: GatewayError) -> bytes:
        return (self.error_format or GatewayError.body)(error, self.request_id)

    async def refuse(self, error: GatewayError, headers: Headers | None = None) -> None:
        body = self.error_body(error)
        headers = [JSON, *(headers or ()), *error_headers(error)]
        # A connection that stays open can skip the unread body. Any other must be closed with care.
        closing = b"close" in self.headers.get(b"connection", b"").lower()
        closing |= self.scope["http_version"] == "1.0"
        expects_continue = b"expect" in self.headers and not self.body_begun
        if self.body_read or not (closing or expects_continue or error.status == 408):
            await self.reply(error.status, headers, [body])
            return
        length = (b"content-length", b"%d" % len(body))
        await self.start(error.status, [*headers, length, (b"connection", b"close")])
        await self.write(body)
        if not expects_continue and error.status != 408:
            # Closing with unread bytes would reset the connection, and lose this reply.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER):
                    while (await self.receive()).get("more_body"):
                        pass
        await self.write(b"", more=False)
