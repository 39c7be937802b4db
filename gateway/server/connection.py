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
from gateway.frontends.http.exchange import ZERO_COPY
from gateway.frontends.http.headers import new_request_id
from gateway.frontends.openai.frontend import ERRORS as OPENAI_ERRORS
from gateway.server import http10
from gateway.server.cork import CorkedTransport
from gateway.server.half_close import HalfClosedTransport
from gateway.server.zero_copy import LongBody, UvicornZeroCopy
from gateway.tensors.tensor import Buffer

_SHUTDOWN_GRACE = 0.5  # at shutdown, the time that a new connection gets to send its request
_LONG_UPLOAD_BYTES = 32 * 1024
_MAX_HEAD_BYTES = 64 * 1024
# Closing a socket that has unread bytes resets it, and loses the replies that are still on their
# way. So what follows a refused request is read and discarded, within these limits.
_LINGER = 2.0
_MAX_DISCARDED_BYTES = 16 * 1024 * 1024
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
        # Set once no more requests will be read: what to send after the replies that are due.
        self._last_words: bytes | None = None
        self._half_closed = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.zero_copy.transport = transport
        self.zero_copy.writes = CorkedTransport(transport)

    def data_received(self, data: Buffer) -> None:
        self._unparsed += len(data)
        if self._last_words is not None:
            if self._unparsed > _MAX_DISCARDED_BYTES:
                self.flow.pause_reading()
            return
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError as error:
                # Of the callbacks, only the one that reads the URL can fail here.
                cause = "Invalid URL" if type(error) is httptools.HttpParserCallbackError else error
                if self._unparsed <= _MAX_HEAD_BYTES:
                    self._refuse(InvalidRequest(f"this is not a valid HTTP/1.1 request: {cause}"))
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade(data[upgrade.args[0] :])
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
            self.headers = []  # uvicorn would add the trailers to the request's headers
            if not self.cycle.keep_alive and self._asks_to_stay_open():
                http10.keep_alive(self.cycle)

    def _asks_to_stay_open(self) -> bool:
        return self.parser.should_keep_alive() and monotonic() < self.deadline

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
        elif self._last_words is not None:
            self._finish()
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def end_of_input(self) -> bool:
        """Returns whether to stay open, to answer a caller that may only have finished sending."""
        if self.scheme == "https":  # the event loop's TLS cannot stay half open
            return False
        self._half_closed = True
        self._stop_parsing(self._last_words or b"")
        if not self._reply_is_due():
            return False
        zero_copy = self.zero_copy
        zero_copy.writes.target = HalfClosedTransport(self.transport, lambda: zero_copy.cycle)
        return True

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
        declared = dict(self.scope["headers"]).get(b"content-length", b"")
        left = int(declared.lstrip(b"0") or 0) - arrived  # the parser has checked it
        if left >= _LONG_UPLOAD_BYTES:
            self._new_parser()  # for the next request
            self.zero_copy.upload = LongBody(self.cycle, left)
            self.flow.pause_reading()  # until the request has a buffer for the body, or is refused

    def _new_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _without_upgrade(self, rest: Buffer) -> bytes:
        """The request to parse again, since an Upgrade header makes the parser skip the body.

        Java's client sends that header by default, to offer HTTP/2.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(InvalidRequest("the gateway speaks plain HTTP/1.1"))
            return b""
        lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._new_parser()
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *lines, b"", rest])

    def enforce_timeouts(self, limits: Limits, now: float) -> None:
        """Applies the header, download and idle timeouts. The server calls it twice a second."""
        if self._head_since < now - limits.upload_timeout_ms / 1000:
            self._refuse(SlowBody("the headers did not arrive in time (limits.upload_timeout_ms)"))
        elif self.transport.get_write_buffer_size():
            if (unsent := self.zero_copy.unread()) != self._unsent[0]:
                self._unsent = unsent, now
            elif now - self._unsent[1] > limits.download_timeout_ms / 1000:
                self.zero_copy.abort()
        elif self.cycle is None or self.cycle.response_complete:
            self._idle_since = self._idle_since or now
            if now - self._idle_since > limits.idle_timeout_ms / 1000:
                self.transport.close()

    def resume_writing(self) -> None:
        self._unsent = (0, math.inf)
        super().resume_writing()

    def _refuse(self, error: GatewayError) -> None:
        """Refuses the request that is arriving, after the replies to those before it."""
        if self._last_words is not None:
            return
        if isinstance(error, SlowBody) and self.flow.read_paused:
            self._head_since = monotonic()  # it waits behind earlier requests, and is not slow
            return
        request_id = new_request_id()
        url = getattr(self, "url", b"")  # as much of it as has arrived
        is_openai = url.startswith(OPENAI_ERRORS.prefix.encode())
        body = OPENAI_ERRORS.body(error, request_id) if is_openai else error.body(request_id)
        head = _REFUSAL_HEAD % (request_id.encode(), len(body))
        answered = self.cycle and self.cycle.more_body and self.cycle.response_started
        self._stop_parsing(b"" if answered else STATUS_LINE[error.status] + head + body)
        self.flow.resume_reading()
        if not self._reply_is_due():
            self._finish()

    def _stop_parsing(self, last_words: bytes) -> None:
        """Drops the request that has arrived only in part, if there is one."""
        self._last_words, self._head_since, self._body_bytes = last_words, math.inf, None
        if self.cycle is None or not self.cycle.more_body:
            return
        if self.pipeline:
            self.pipeline.popleft()
            self.cycle = self.pipeline[0][0] if self.pipeline else self.zero_copy.cycle
        else:
            self.cycle.disconnected = True
            self.cycle.message_event.set()

    def _reply_is_due(self) -> bool:
        cycle = self.cycle  # the newest request, which is answered last
        return cycle is not None and not (cycle.response_complete or cycle.disconnected)

    def _finish(self) -> None:
        if self.transport.is_closing():
            return
        writes = self.zero_copy.writes
        if self._last_words:
            writes.write(self._last_words)
        writes.uncork()
        if self._half_closed:
            self.transport.close()
            return
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.loop.call_later(_LINGER, self.transport.close)
