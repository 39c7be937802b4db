"""Parses a request's head, and a chunked body. Neither takes a byte of what follows it.

httptools does not tell where a message has ended, so it is fed only up to the next possible end.
"""

import sys
from urllib.parse import unquote

import httptools

from gateway.errors import InvalidRequest, TooLarge
from gateway.frontends.http.headers import Headers
from gateway.server.wire import Wire

_MAX_HEAD_BYTES = 64 * 1024
_CHUNKS_PER_TURN = 256
_END = b"\r\n\r\n"
# Most clients repeat a few heads byte for byte. So many are kept, each up to this long.
_KNOWN_HEADS, _KNOWN_HEAD_BYTES = 256, 1024
known_heads: dict[bytes, "Head"] = {}


def _invalid(cause: object) -> InvalidRequest:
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
            raise _invalid(error) from None
        if self._size > _MAX_HEAD_BYTES:
            raise TooLarge(f"the headers are longer than {_MAX_HEAD_BYTES} bytes")


class Head(_Parser):
    """Once it is done it must not change, since requests with the same bytes share it."""

    on_body = on_chunk_header = on_message_complete = None
    url, method, version = b"", "GET", "1.1"
    path, raw_path, query = "/", b"/", b""
    length, chunked, keep_alive = 0, False, True
    tail = b""  # of what was fed, where the blank line may have begun

    def __init__(self) -> None:
        self.lines: Headers = []
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, data: bytes) -> None:
        self._feed(data)
        if not self.done:
            self.tail = (self.tail + data)[-3:]
            return
        self.method = self._parser.get_method().decode()
        self.version = self._parser.get_http_version()
        del self._parser  # it refers back to this object, which could then not be freed at once
        self._read_target()
        self._read_framing()
        if len(data) == self._size <= _KNOWN_HEAD_BYTES:
            if len(known_heads) == _KNOWN_HEADS:
                known_heads.clear()
            known_heads[data] = self

    def on_url(self, part: bytes) -> None:
        self.url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.lines.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.done = True

    def _read_target(self) -> None:
        if self.method == "CONNECT":
            raise InvalidRequest("the gateway speaks plain HTTP/1.1")
        try:
            url = httptools.parse_url(self.url)
            self.path = unquote(url.path.decode("ascii"))
        except (httptools.HttpParserError, AttributeError, UnicodeError):
            raise _invalid("Invalid URL") from None
        self.raw_path, self.query = url.path, url.query or b""

    def _read_framing(self) -> None:
        """httptools allows more, but a proxy may then see the request end in another place."""
        if self.version not in ("1.0", "1.1"):
            raise _invalid("Invalid HTTP version")
        given = dict(self.lines)
        self.length = int(given.get(b"content-length", b"").lstrip(b"0") or 0)
        if b"transfer-encoding" in given:
            if self.version == "1.0" or b"content-length" in given:
                raise _invalid("Transfer-Encoding goes with neither HTTP/1.0 nor Content-Length")
            if self._joined(b"transfer-encoding") != b"chunked":
                raise _invalid("Transfer-Encoding may only be chunked")
            self.chunked = True
        if self.version == "1.0" or b"connection" in given:
            asked = self._joined(b"connection")
            offered = self.version == "1.1" or b"keep-alive" in asked
            self.keep_alive = offered and b"close" not in asked

    def _joined(self, name: bytes) -> bytes:
        return b",".join([value for found, value in self.lines if found == name]).lower()


def take_head(wire: Wire, tail: bytes = b"") -> bytes:
    """The input up to the next blank line, which may have begun in `tail`."""
    start = (tail + wire.input if tail else wire.input).find(_END)
    return wire.take(start + len(_END) - len(tail) if start >= 0 else len(wire.input))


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
