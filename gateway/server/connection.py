"""uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
import math
from itertools import chain
from time import monotonic
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from gateway.config.settings import Limits
from gateway.errors import GatewayError, InvalidRequest, SlowBody, TooLarge
from gateway.frontends.http.exchange import ZERO_COPY, new_request_id
from gateway.server.cork import CorkedTransport
from gateway.server.zero_copy import LongBody, UvicornZeroCopy
from gateway.tensors.tensor import Buffer

_SHUTDOWN_GRACE = 0.5  # at shutdown, the time that a new connection gets to send its request
_LONG_UPLOAD_BYTES = 32 * 1024
_MAX_HEAD_BYTES = 64 * 1024
_REFUSAL_HEAD = (
    b"content-type: application/json\r\nconnection: close\r\n"
    b"x-request-id: %b\r\ncontent-length: %d\r\n\r\n"
)


class Connection(HttpToolsProtocol):
    def __init__(self, config: uvicorn.Config, server: ServerState, state: dict[str, Any]) -> None:
        super().__init__(config, server, state)
        self.zero_copy = UvicornZeroCopy()
        self._extensions: Any = {ZERO_COPY: self.zero_copy}
        # Bytes of headers or trailers so far. The parser reports each only once it is complete.
        self._unparsed = 0
        self._head_since = math.inf  # when the request line began; inf once the headers are in
        # Bytes so far of a body that began in the current read. None once the body is complete.
        self._body_bytes: int | None = None
        self._idle_since = 0.0
        self._unsent = (0, math.inf)  # bytes that the caller has yet to read, and since when

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.zero_copy.writes = CorkedTransport(transport)

    def data_received(self, data: Buffer) -> None:
        self._unparsed += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            if self._unparsed <= _MAX_HEAD_BYTES:
                self._refuse(InvalidRequest("this is not a valid HTTP/1.1 request"))
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        if self._unparsed > _MAX_HEAD_BYTES:
            self._refuse(TooLarge(f"the headers are longer than {_MAX_HEAD_BYTES} bytes"))
        elif self._body_bytes is not None and not self.transport.is_closing():
            self._bypass_the_parser(self._body_bytes)

    def on_message_begin(self) -> None:
        HttpToolsProtocol.on_message_begin(self)
        self._unparsed, self._head_since = 0, monotonic()

    def on_headers_complete(self) -> None:
        self._head_since, self._idle_since = math.inf, 0.0
        self._unparsed = sum(map(len, chain([self.url], *self.headers))) + 4 * len(self.headers)
        if self._unparsed > _MAX_HEAD_BYTES:
            raise OverflowError  # stops the parser
        if not self.parser.should_upgrade():
            self._unparsed = self._body_bytes = 0
            self.scope["extensions"] = self._extensions
            HttpToolsProtocol.on_headers_complete(self)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self.zero_copy.cycle = cycle
        cycle.transport = self.zero_copy.writes  # type: ignore[assignment]
        HttpToolsProtocol._start_asgi_task(self, cycle, app)

    def on_body(self, body: bytes) -> None:
        cycle, self._unparsed = self.cycle, 0
        if self._body_bytes is not None:
            self._body_bytes += len(body)
        if cycle.body or cycle.response_complete:
            super().on_body(body)
        else:
            # Saves two copies: into uvicorn's bytearray, and out of it again.
            cycle.body = body  # type: ignore[assignment]
            cycle.message_event.set()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._body_bytes, self.cycle.more_body = None, False
            self.cycle.message_event.set()
            if not self.pipeline:
                self.flow.resume_reading()  # a paused connection would not notice a hang-up

    def on_response_complete(self) -> None:
        """Skips uvicorn's keep-alive timer, since `enforce_timeouts` closes idle connections."""
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.pipeline:  # uvicorn marks only the newest request, not the running one
            self.zero_copy.cycle.disconnected = True
        if self.zero_copy.on_hang_up:
            self.zero_copy.on_hang_up()

    def shutdown(self) -> None:
        """Waits briefly for a request that is still arriving, which uvicorn would cut off."""
        if self.cycle is None or self._head_since < math.inf:
            self.retire(within=0)
            self.loop.call_later(_SHUTDOWN_GRACE, super().shutdown)
        else:
            super().shutdown()

    def _bypass_the_parser(self, arrived: int) -> None:
        """Lets the rest of a long body be read straight into the request's own buffer."""
        self._body_bytes = None
        declared = dict(self.headers).get(b"content-length", b"")
        left = int(declared.lstrip(b"0") or 0) - arrived  # the parser has checked it
        if left >= _LONG_UPLOAD_BYTES:
            self._new_parser()  # for the next request
            self.zero_copy.upload = LongBody(self.cycle, left)
            self.flow.pause_reading()  # until the request has a buffer for the body, or is refused

    def _new_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _decline_upgrade(self, rest: Buffer) -> None:
        """Parses the request again without its Upgrade header, which makes the parser skip a body.

        Java's client sends that header by default, to offer HTTP/2.
        """
        method = self.parser.get_method()
        if method == b"CONNECT" or self.pipeline:
            self._refuse(InvalidRequest("the gateway speaks plain HTTP/1.1"))
            return
        lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._new_parser()
        self.data_received(
            b"\r\n".join([b"%b %b HTTP/1.1" % (method, self.url), *lines, b"", rest])
        )

    def enforce_timeouts(self, limits: Limits, now: float) -> None:
        """Applies the header, download and idle timeouts. The server calls it twice a second."""
        if self._head_since < now - limits.upload_timeout_ms / 1000:
            self._refuse(SlowBody("the headers did not arrive in time (limits.upload_timeout_ms)"))
        elif unsent := self.transport.get_write_buffer_size():
            if unsent != self._unsent[0]:
                self._unsent = unsent, now
            elif now - self._unsent[1] > limits.download_timeout_ms / 1000:
                self.transport.abort()
        elif self.cycle is None or self.cycle.response_complete:
            self._idle_since = self._idle_since or now
            if now - self._idle_since > limits.idle_timeout_ms / 1000:
                self.transport.close()

    def resume_writing(self) -> None:
        self._unsent = (0, math.inf)
        super().resume_writing()

    def _refuse(self, error: GatewayError) -> None:
        self._head_since = math.inf
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            request_id = new_request_id()
            body = error.body(request_id)
            head = _REFUSAL_HEAD % (request_id.encode(), len(body))
            self.transport.write(STATUS_LINE[error.status] + head + body)
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()
