"""Parses a request's head, and a chunked body. Neither takes a byte of what follows it.

httptools does not tell where a message has ended, so it is fed only up to the next possible end.
"""

import sys

import httptools

from gateway.errors import InvalidRequest, TooLarge
from gateway.frontends.http.headers import Headers
from gateway.server.wire import Wire

_MAX_HEAD_BYTES = 64 * 1024
_CHUNKS_PER_TURN = 256
_END = b"\r\n\r\n"


def invalid(cause: object) -> InvalidRequest:
    return InvalidRequest(f"this is not a valid HTTP/1.1 request: {cause}")


class _Parser:
    """httptools calls the methods named on_*. It is slow to find that one is missing."""

    on_message_begin = on_chunk_complete = None
    _parser: httptools.HttpRequestParser
    done = False
    _size = 0  # of the head, or of the framing and trailers since the last data

    def _feed(self, data: bytes) -> None:
        self._size += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # an offer, such as of HTTP/2 by Java's client
        except httptools.HttpParserError as error:
            raise invalid(error) from None
        if self._size > _MAX_HEAD_BYTES:
            raise TooLarge(f"the headers are longer than {_MAX_HEAD_BYTES} bytes")


class Head(_Parser):
    on_body = on_chunk_header = on_message_complete = None
    url, method, version = b"", "GET", "1.1"
    _tail = b""  # of what was fed, where the blank line may have begun

    def __init__(self) -> None:
        self.lines: Headers = []
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, wire: Wire) -> None:
        tail = self._tail
        start = (tail + wire.input if tail else wire.input).find(_END)
        data = wire.take(start + len(_END) - len(tail) if start >= 0 else len(wire.input))
        self._feed(data)
        if not self.done:
            self._tail = (tail + data)[-3:]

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
        self._pieces: list[bytes] = []
        self._data_left = 0  # of this chunk, with its line break
        self._line = b""  # what has come of the line after that
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")

    def read(self, wire: Wire) -> bytes:
        for _ in range(_CHUNKS_PER_TURN):
            if self.done or not wire.input:
                break
            end = wire.input.find(b"\n", self._data_left) + 1
            data = wire.take(end or len(wire.input))
            self._line += data[self._data_left :]
            self._data_left = max(self._data_left - len(data), 0)
            self._feed(data)
            if end:
                self._line = b""
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def on_chunk_header(self) -> None:
        size = int(self._line.partition(b";")[0], 16)  # the parser has checked it
        self._data_left = size and min(size + 2, sys.maxsize)

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size = 0

    def on_message_complete(self) -> None:
        self.done = True
