"""Parses a request's head, and a chunked body. Neither takes a byte of what follows it."""

import httptools

from gateway.errors import InvalidRequest, TooLarge
from gateway.frontends.http.headers import Headers
from gateway.server.wire import Wire

_MAX_HEAD_BYTES = 64 * 1024
_END = b"\r\n\r\n"


def invalid(cause: object) -> InvalidRequest:
    return InvalidRequest(f"this is not a valid HTTP/1.1 request: {cause}")


class _Parser:
    """httptools calls the methods named on_*. It is slow to find that one is missing."""

    on_message_begin = on_chunk_header = on_chunk_complete = None
    _parser: httptools.HttpRequestParser
    done = False
    _size = 0  # of the head, or of the framing and trailers since the last data
    _tail = b""  # of what was fed, where a blank line may have begun

    def feed(self, wire: Wire) -> None:
        """Stops after a blank line, since httptools does not tell where a message has ended."""
        tail = self._tail
        if tail and (start := (tail + wire.input[:3]).find(_END)) >= 0:
            data = wire.take(start + len(_END) - len(tail))
        else:
            start = wire.input.find(_END)
            data = wire.take(start + len(_END) if start >= 0 else len(wire.input))
        self._size += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # an offer, such as of HTTP/2 by Java's client
        except httptools.HttpParserError as error:
            raise invalid(error) from None
        if self._size > _MAX_HEAD_BYTES:
            raise TooLarge(f"the headers are longer than {_MAX_HEAD_BYTES} bytes")
        if not self.done:
            self._tail = (tail + data[-3:])[-3:]


class Head(_Parser):
    on_body = on_message_complete = None
    url, method, version = b"", "GET", "1.1"

    def __init__(self) -> None:
        self.lines: Headers = []
        self._parser = httptools.HttpRequestParser(self)

    def on_url(self, part: bytes) -> None:
        self.url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.lines.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.method = self._parser.get_method().decode()
        self.version, self.done = self._parser.get_http_version(), True
        del self._parser  # it refers back to this object, which could then not be freed at once

    def target(self) -> tuple[str, bytes]:
        """The path, still escaped, and the query."""
        if self.method == "CONNECT":
            raise InvalidRequest("the gateway speaks plain HTTP/1.1")
        try:
            url = httptools.parse_url(self.url)
            return url.path.decode("ascii"), url.query or b""
        except (httptools.HttpParserError, AttributeError, UnicodeError):
            raise invalid("Invalid URL") from None


class Chunks(_Parser):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self._size = 0

    def on_message_complete(self) -> None:
        self.done = True
