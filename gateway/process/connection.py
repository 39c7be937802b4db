"""uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
import math
import os
from collections.abc import Callable
from time import monotonic

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gateway.api.exchange import ON_HANG_UP
from gateway.errors import GatewayError, InvalidRequest, SlowBody, TooLarge
from gateway.settings import Limits

_MAX_HEAD_BYTES = 64 * 1024
_REFUSAL_HEAD = (
    b"content-type: application/json\r\nconnection: close\r\n"
    b"x-request-id: %b\r\ncontent-length: %d\r\n\r\n"
)


class _HeadWithBody:
    """Writes a reply's head together with the start of its body, which saves a system call."""

    __slots__ = ("_head", "_transport", "close", "is_closing")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head is None and not data.startswith(b"HTTP/1.1 100"):
            self._head = data
        elif self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:
            self._transport.write(data)


class Connection(HttpToolsProtocol):
    _on_hang_up: Callable[[], None] | None = None
    _head_bytes = _unparsed = 0
    _head_since = math.inf  # while the request line and headers are arriving
    _idle_since = 0.0
    _unsent = (0, math.inf)  # bytes that the caller has yet to read, and since when

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes, self._unparsed, self._head_since = 0, 0, monotonic()

    def on_url(self, url: bytes) -> None:
        self._head_bytes += len(url)
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_since, self._idle_since, self._unparsed = math.inf, 0.0, 0
        if self._head_bytes > _MAX_HEAD_BYTES:
            raise OverflowError  # stops the parser
        if self.parser.should_upgrade():
            return
        self.scope["extensions"] = {ON_HANG_UP: self._watch}  # type: ignore[dict-item]
        super().on_headers_complete()
        if self.scope["method"] == "POST":
            self.cycle.transport = _HeadWithBody(self.transport)  # type: ignore[assignment]

    def _watch(self, on_hang_up: Callable[[], None] | None) -> None:
        self._on_hang_up = on_hang_up
        if self.cycle.disconnected and on_hang_up:
            on_hang_up()
        elif not self.pipeline:
            self.flow.resume_reading()  # or the end of the connection would go unseen

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._on_hang_up:
            self._on_hang_up()

    def on_body(self, body: bytes) -> None:
        cycle, self._unparsed = self.cycle, 0
        if cycle.body or cycle.response_complete:
            super().on_body(body)
        else:
            # Saves two copies: into uvicorn's bytearray, and out of it again.
            cycle.body = body  # type: ignore[assignment]
            cycle.message_event.set()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unparsed += len(data)  # the parser reports a header or trailer only once it is whole
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            if self._head_bytes <= _MAX_HEAD_BYTES:
                self._refuse(InvalidRequest("this is not a valid HTTP/1.1 request"))
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        if max(self._head_bytes, self._unparsed) > _MAX_HEAD_BYTES:
            self._refuse(TooLarge(f"the headers are longer than {_MAX_HEAD_BYTES} bytes"))

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default, and the parser would skip the body for it."""
        method = self.parser.get_method()
        if method == b"CONNECT" or self.pipeline:
            self._refuse(InvalidRequest("the gateway speaks plain HTTP/1.1"))
            return
        lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(
            b"\r\n".join([b"%b %b HTTP/1.1" % (method, self.url), *lines, b"", rest])
        )

    def enforce(self, limits: Limits, now: float) -> None:
        """Called a few times a second."""
        if self._head_since < now - limits.upload_timeout_ms / 1000:
            self._refuse(SlowBody("the headers did not arrive in time (limits.upload_timeout_ms)"))
        elif unsent := self.transport.get_write_buffer_size():
            if unsent != self._unsent[0]:
                self._unsent = unsent, now
            elif now - self._unsent[1] > limits.download_timeout_ms / 1000:
                self.transport.abort()
        elif self.cycle is None or self.cycle.response_complete:
            # uvicorn's own timer covers neither a new connection nor the rest of a refused body.
            self._idle_since = self._idle_since or now
            if now - self._idle_since > limits.idle_timeout_ms / 1000:
                self.transport.close()

    def resume_writing(self) -> None:
        self._unsent = (0, math.inf)
        super().resume_writing()

    def _refuse(self, error: GatewayError) -> None:
        self._head_since = math.inf
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            request_id = os.urandom(16).hex()
            body = error.body(request_id)
            head = _REFUSAL_HEAD % (request_id.encode(), len(body))
            self.transport.write(STATUS_LINE[error.status] + head + body)
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()
