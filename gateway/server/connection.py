"""One caller's connection. It reads a request, answers it, and only then looks at the next."""

import asyncio
import contextlib
import contextvars
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from gateway.config.live import LiveSettings
from gateway.errors import Bug, GatewayError, SlowBody
from gateway.frontends.http.exchange import HttpExchange
from gateway.frontends.openai.frontend import ERRORS as OPENAI_ERRORS
from gateway.server.parsing import Head, known_heads, take_head
from gateway.server.socket_exchange import SocketExchange
from gateway.server.wire import Wire
from gateway.telemetry.logs import log

_SHUTDOWN_GRACE = 0.5  # at shutdown, the time that a new connection gets to send its request
# Closing a socket that has unread bytes resets it, and loses the replies that are still on their
# way. So what follows a refused request is read and discarded, within these limits.
_LINGER, _LINGER_BYTES = 2.0, 16 * 1024 * 1024
_REPLY_START = b"HTTP/1.1"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25


@dataclass
class Site:
    """What the connections of one worker share."""

    serve: Callable[[HttpExchange], Awaitable[None]]
    state: dict[str, Any]  # of the application's lifespan
    settings: LiveSettings
    connections: set["Connection"] = field(default_factory=set)
    requests: set[asyncio.Task[None]] = field(default_factory=set)
    draining: bool = False


class Connection(Wire):
    _task: asyncio.Task[None] | None = None  # from a request's first byte to its last
    _exchange: SocketExchange | None = None  # from its head to the end of its reply
    _used = _stopping = False
    _idle_since = 0.0

    def __init__(self, site: Site) -> None:
        self._site, self._loop = site, asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._site.connections.add(self)
        self.draining = self._site.draining

    def buffer_updated(self, nbytes: int) -> None:
        Wire.buffer_updated(self, nbytes)
        if not self._task:
            self._next_request()

    def eof_received(self) -> bool:
        stays_open = super().eof_received() and self._task is not None
        if stays_open:
            self._probe_for_hang_up(len(_REPLY_START), _FIRST_PAUSE)
        return stays_open

    def connection_lost(self, exc: Exception | None) -> None:
        self._site.connections.discard(self)
        super().connection_lost(exc)

    def _next_request(self) -> None:
        if self.input and self.input[0] in b"\r\n":  # some clients add a line break to a body
            self.take(len(self.input) - len(self.input.lstrip(b"\r\n")))
        if self.input and not self.transport.is_closing():
            # A new context, or the request would inherit the variables of the one before it.
            self._task = self._loop.create_task(self._serve(), context=contextvars.Context())
            self._site.requests.add(self._task)
            self._used, self._idle_since = True, 0.0
        elif self.ended or self._stopping:
            self.transport.close()

    async def _serve(self) -> None:
        data, stays_open = take_head(self), False
        head = known_heads.get(data) or Head()
        try:
            try:
                if not head.done:
                    head.feed(data)
                if not head.done:
                    await self._read_rest_of(head)
                self._exchange = exchange = SocketExchange(self, self._site.state, head)
                await self._site.serve(exchange)
            except Exception as error:
                exchange = await self._refuse(head, error)
            self._exchange = None
            stays_open = exchange.answered and exchange.keep_alive
            if exchange.answered and (not exchange.complete or (self.input and not stays_open)):
                stays_open = await self._discard_rest_of(exchange)
        finally:
            self._site.requests.discard(self._task)
            self._task = self._exchange = None
            if stays_open:
                self._next_request()
            else:
                self.transport.close()

    async def _read_rest_of(self, head: Head) -> None:
        try:
            async with asyncio.timeout(self._site.settings.current.limits.upload_timeout_ms / 1000):
                while not head.done:
                    if not self.input:
                        await self.more()
                    head.feed(take_head(self, head.tail))
        except TimeoutError:
            raise SlowBody(
                "the headers did not arrive in time (limits.upload_timeout_ms)"
            ) from None

    async def _refuse(self, head: Head, error: Exception) -> SocketExchange:
        """Answers what is no request, or what a bug has left without a reply."""
        if not isinstance(error, GatewayError):
            log.error("a request failed", exc_info=error)
            error = Bug(error)
        if not (exchange := self._exchange):
            exchange = SocketExchange(self, {}, Head())
            exchange.body_read, exchange.complete = True, False
            if head.url.startswith(OPENAI_ERRORS.prefix.encode()):
                exchange.error_format = OPENAI_ERRORS.body
        if not exchange.head_sent:
            exchange.keep_alive = False
            await exchange.refuse(error)
        return exchange

    async def _discard_rest_of(self, exchange: SocketExchange) -> bool:
        """Returns whether another request can follow."""
        with contextlib.suppress(GatewayError, TimeoutError):
            if exchange.keep_alive:
                async with asyncio.timeout(
                    self._site.settings.current.limits.idle_timeout_ms / 1000
                ):
                    await exchange.skip_body()
                return True
        with contextlib.suppress(GatewayError, TimeoutError):
            if self.transport.can_write_eof() and not self.transport.is_closing():
                self.transport.write_eof()
            async with asyncio.timeout(_LINGER):
                await self.skip(_LINGER_BYTES)
        return False

    def _probe_for_hang_up(self, probes: int, pause: float) -> None:
        """Tells a caller that has only finished sending, as `nc -N` does, from one that has left.

        Both arrive as the end of the input, but one that has left answers a write with a reset.
        So this writes bytes that change nothing: the first of the status line, or a leading zero
        for a stream's next chunk. A TCP proxy learns of a hang-up from one, and tells at the next.
        """
        if probes and (exchange := self._exchange) and exchange.complete:
            probes, ahead = probes - 1, self.sent_ahead
            if not exchange.head_sent:
                self.write(_REPLY_START[: ahead + 1])
                self.sent_ahead = ahead + 1
            elif exchange.in_chunks and not exchange.answered:
                self.write(b"0")
        if self.transport.is_closing():
            return
        # The event loop no longer reads this socket, so it would not see the reset.
        if self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            later = min(2 * pause, _LONGEST_PAUSE)
            self._loop.call_later(pause, self._probe_for_hang_up, probes, later)

    def enforce_timeouts(self, now: float) -> None:
        """Applies the download and idle timeouts. The server calls it twice a second."""
        limits = self._site.settings.current.limits
        if self.transport.get_write_buffer_size():
            if self.stalled_for(now) > limits.download_timeout_ms / 1000:
                self.reset()
        elif not self._task:
            self._idle_since = self._idle_since or now
            if now - self._idle_since > limits.idle_timeout_ms / 1000:
                self.transport.close()

    def shut_down(self, patient: bool = True) -> None:
        """Closes after the replies that are due. A request on its way gets a moment to arrive."""
        self._stopping = True
        if self._exchange:
            return
        if patient and (self._task or not self._used):
            self._loop.call_later(_SHUTDOWN_GRACE, self.shut_down, False)
        else:
            self.transport.close()
