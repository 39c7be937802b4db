"""An HTTP client for one gateway, which tells a request that was never sent from a lost one."""

import asyncio
import os
import re
import ssl
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast
from urllib.parse import quote, urlsplit

import httptools
import orjson

from gateway.errors import SetupError, quoted

KEY_VARIABLE = "TRITON_GATEWAY_KEY"
_CONNECT_SECONDS = 10
_SPARE_SECONDS = 30  # past the deadline, at which the gateway itself answers
_REUSE_SECONDS = 1  # a request on a connection that is just being closed would count as lost


class NotSent(Exception):
    """There was no connection, so nothing ran."""


class Lost(Exception):
    """No whole reply came, so the request may have run."""


@dataclass(slots=True)
class Reply:
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    seconds: float = 0.0

    @property
    def json_length(self) -> int:
        """KServe's binary tensors follow it."""
        text = self.headers.get(b"inference-header-content-length", b"")
        return int(text) if text.isdigit() else len(self.body)

    def json(self) -> dict[str, Any]:
        """Empty unless the body is a JSON object."""
        try:
            document = orjson.loads(memoryview(self.body)[: self.json_length])
        except ValueError:
            return {}
        return document if type(document) is dict else {}

    @property
    def triton_seconds(self) -> float:
        found = re.search(rb"triton;dur=(\d+\.?\d*)", self.headers.get(b"server-timing", b""))
        return float(found[1]) / 1000 if found else 0.0

    @property
    def retry_after(self) -> int:
        text = self.headers.get(b"retry-after", b"")
        return int(text) if text.isdigit() else 1


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._reply = Reply()
        self._waiter: asyncio.Future[Reply] | None = None
        self.idle_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def exchange(self, head: bytes, body: bytes) -> asyncio.Future[Reply]:
        self._reply, self._waiter = Reply(), asyncio.get_running_loop().create_future()
        self.transport.writelines([head, body])
        return self._waiter

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail("the reply is not HTTP")

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail("the connection closed before the reply")

    def fail(self, why: str) -> None:
        self.transport.abort()
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(Lost(why))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._reply.headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._reply.body += body

    def on_message_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(self._reply)
        self._reply, self._waiter = Reply(), None
        if not self._parser.should_keep_alive() or self.transport.get_write_buffer_size():
            self.transport.abort()


class Client:
    """Sends at low priority. It holds no more connections than it has had requests at once."""

    def __init__(self, url: str, timeout_ms: int) -> None:
        self.url, self.timeout = url, timeout_ms / 1000 + _SPARE_SECONDS
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError
            host = parts.netloc.encode("idna").decode()
        except ValueError:
            raise SetupError("--url must look like http://localhost:8080") from None
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not key.isprintable():
            raise SetupError(f"{KEY_VARIABLE} holds more than one line of text; set it to one key")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self._headers = f"Host: {host}\r\nX-Priority: low\r\nX-Timeout-Ms: {timeout_ms}\r\n"
        self._headers += f"Authorization: Bearer {key}\r\n" if key else ""
        self._idle: list[_Connection] = []

    async def get(self, path: str) -> Reply:
        return await self.send(await self.connect(), path, None, "")

    async def connect(self) -> _Connection:
        while self._idle:
            idle = self._idle.pop()
            if not idle.transport.is_closing() and monotonic() < idle.idle_since + _REUSE_SECONDS:
                return idle
            idle.transport.abort()
        loop, (host, port) = asyncio.get_running_loop(), self._address
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return (await loop.create_connection(_Connection, str(host), port, ssl=self._tls))[
                    1
                ]
        except OSError as error:
            why = error.strerror or str(error) or "no answer"
            raise NotSent(f"cannot connect to {quoted(self.url)} ({why})") from None

    async def send(
        self,
        connection: _Connection,
        path: str,
        body: bytes | None,
        content_type: str,
        headers: str = "",
    ) -> Reply:
        if connection.transport.is_closing():
            raise NotSent(f"{quoted(self.url)} closed the connection")
        head = f"{'GET' if body is None else 'POST'} {self._prefix}{path} HTTP/1.1\r\n"
        if body is not None:
            head += f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n"
        began, loop = monotonic(), asyncio.get_running_loop()
        timer = loop.call_later(self.timeout, connection.fail, "no reply came in time")
        try:
            reply = await connection.exchange(
                f"{head}{self._headers}{headers}\r\n".encode(), body or b""
            )
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        finally:
            timer.cancel()
        connection.idle_since = monotonic()
        reply.seconds = connection.idle_since - began
        self._idle.append(connection)
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()
