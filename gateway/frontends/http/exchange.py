"""One HTTP request and its reply, as the front ends see them under any server."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Message, Scope, Send

from gateway.config.settings import Settings
from gateway.errors import GatewayError, InvalidRequest, quoted
from gateway.frontends.http.headers import Headers, RequestHeaders, error_headers
from gateway.tensors.tensor import Buffer

ErrorBody = Callable[[GatewayError, str], bytes]  # takes the request's id

JSON = (b"content-type", b"application/json")

WRITE_BYTES = 1024 * 1024
_SHORT_BYTES = 64 * 1024  # a connection buffers this much without making its writer wait
_LINGER = 5.0  # seconds for which the rest of a refused body is read


class HttpExchange(RequestHeaders, ABC):
    """A subclass gives ASGI's `receive` and `send`. That of `serve` adds quicker ways."""

    method: str
    path: str  # below the application's root
    query_string: bytes
    http_version: str
    peer: Hashable
    state: Mapping[str, Any]  # of the application's lifespan
    scope: Scope

    settings: Settings  # the one snapshot that this request sees; the router takes it
    error_format: ErrorBody | None = None  # where an API has its own
    intercepted = False  # all of the reply must pass through `send`
    can_fill = False  # the body has a known length, and can be read into one buffer
    body_begun = body_read = started = False
    written = 0  # bytes that `write_all` has handed to the server

    @abstractmethod
    def receive(self) -> Awaitable[Message]: ...

    @abstractmethod
    def send(self, message: Message) -> Awaitable[None]: ...

    @abstractmethod
    def on_hang_up(self, notify: Callable[[], None] | None) -> None:
        """Calls `notify` if the caller leaves. Call it after the body is read; None cancels it."""

    def whole_body(self) -> bytes | None:
        """Takes the body, if all of it is known to have arrived."""
        return None

    async def fill(self, space: memoryview, on_progress: Callable[[int], None]) -> None:
        """With `can_fill`: reads the whole body into `space`. Raises if the caller leaves."""
        raise NotImplementedError

    def unread(self) -> int:
        """The bytes that were written, and that the caller is known not to have taken."""
        return 0

    def abort(self) -> bool:
        """Resets the connection and discards those bytes. Returns whether the server can."""
        return False

    def intercept(self, send: Send) -> None:
        """From now on the reply goes through `send`, which belongs to some middleware."""
        self.send, self.intercepted = send, True  # type: ignore[assignment, method-assign]

    def count_header(self, name: bytes) -> int | None:
        if name not in self.headers:
            return None
        text = self.headers[name].strip()
        if text and not (text.isdigit() and len(text) < 20):
            given = quoted(self.header(name))
            raise InvalidRequest(f"{name.decode().title()} must be a count of bytes, not {given}")
        return int(text) if text else None

    def query(self) -> list[tuple[str, str]]:
        text = self.query_string
        return parse_qsl(text.decode(errors="replace"), keep_blank_values=True) if text else []

    def start(self, status: int, headers: Headers) -> Awaitable[None]:
        self.started = True
        headers.append((b"x-request-id", self.request_id.encode()))
        return self.send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, data: Buffer, more: bool = True) -> Awaitable[None]:
        return self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def write_all(self, chunks: Sequence[Buffer]) -> None:
        """Writes in pieces, and waits for the caller between them."""
        for chunk in chunks:
            for start in range(0, len(chunk), WRITE_BYTES):
                piece = memoryview(chunk)[start : start + WRITE_BYTES]
                await self.write(piece)
                self.written += len(piece)

    def reply(
        self, status: int, headers: Headers, chunks: Sequence[Buffer]
    ) -> Awaitable[None] | None:
        """Returns what is left to await, if the reply could not be sent at once."""
        return self._reply(status, headers, chunks)

    async def _reply(self, status: int, headers: Headers, chunks: Sequence[Buffer]) -> None:
        size = sum(map(len, chunks))
        await self.start(status, [*headers, (b"content-length", b"%d" % size)])
        if len(chunks) == 1 and size <= _SHORT_BYTES:
            await self.write(chunks[0], more=False)
        else:
            await self.write_all(chunks)
            await self.write(b"", more=False)  # waits for a slow reader, whose bytes stay claimed

    def error_body(self, error: GatewayError) -> bytes:
        return (self.error_format or GatewayError.body)(error, self.request_id)

    async def refuse(self, error: GatewayError, headers: Headers | None = None) -> None:
        body = self.error_body(error)
        headers = [JSON, *(headers or ()), *error_headers(error)]
        # A connection that stays open can skip the unread body. Any other must be closed with care.
        closing = b"close" in self.headers.get(b"connection", b"").lower()
        closing |= self.http_version == "1.0"
        expects_continue = b"expect" in self.headers and not self.body_begun
        if self.body_read or not (closing or expects_continue or error.status == 408):
            if writing := self.reply(error.status, headers, [body]):
                await writing
            return
        length = (b"content-length", b"%d" % len(body))
        await self.start(error.status, [*headers, length, (b"connection", b"close")])
        await self.write(body)
        if not expects_continue and error.status != 408:
            # Closing with unread bytes would reset the connection, and lose this reply.
            with contextlib.suppress(TimeoutError, GatewayError):
                async with asyncio.timeout(_LINGER):
                    while (await self.receive()).get("more_body"):
                        pass
        await self.write(b"", more=False)
