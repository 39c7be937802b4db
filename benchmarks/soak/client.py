"""An HTTP client that tracks its connections by port, to tell which ones a killed worker held."""

import asyncio
import socket
import struct
from dataclasses import dataclass, field
from time import monotonic

import httptools

_MS_SINCE_DATA = struct.Struct("52xI")  # tcpi_last_data_recv, in the kernel's struct tcp_info
_SCRATCH = memoryview(bytearray(256 * 1024))


@dataclass
class Answer:
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False
    received_at: float = 0.0  # when the bytes now being parsed reached the socket
    began: float = 0.0
    last_event_at: float = 0.0
    longest_gap: float = 0.0  # between two events of a stream

    def on_headers_complete(self):
        self.began = self.received_at

    def on_header(self, name, value):
        self.headers[name.decode().title()] = value.decode()

    def on_body(self, data):
        self.body += data
        if b"data: " in data:
            gap = self.received_at - (self.last_event_at or self.began)
            self.longest_gap, self.last_event_at = max(self.longest_gap, gap), self.received_at

    def on_message_complete(self):
        self.complete = True


class Connection(asyncio.BufferedProtocol):
    def __init__(self, by_port):
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._socket.bind(("127.0.0.1", 0))  # so that the port is known before a worker accepts
        self._port = self._socket.getsockname()[1]
        self._by_port = by_port
        self._transport = None
        self._received, self._received_at = asyncio.Queue(), 0.0
        self.worker_was_killed = False
        by_port[self._port] = self

    async def open(self, port):
        loop = asyncio.get_running_loop()
        await loop.sock_connect(self._socket, ("127.0.0.1", port))
        self._transport, _ = await loop.create_connection(lambda: self, sock=self._socket)

    def get_buffer(self, _):
        """Asks the kernel when the data arrived.

        This loop also checks other answers, so it may get here 100 ms late. The kernel must be
        asked before the read, because reading lets more of a long answer arrive.
        """
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MS_SINCE_DATA.size)
        self._received_at = monotonic() - _MS_SINCE_DATA.unpack(info)[0] / 1000
        return _SCRATCH

    def buffer_updated(self, nbytes):
        self._received.put_nowait((self._received_at, bytes(_SCRATCH[:nbytes])))

    def connection_lost(self, _):
        self._received.put_nowait((monotonic(), b""))

    def send(self, method, path, headers, body=b"", withhold=0):
        """`withhold` bytes at the end of the body are declared and never sent."""
        headers = {"Host": "soak", "Content-Length": len(body), **headers}
        lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        if self._transport.is_closing():
            raise ConnectionResetError("closed while idle")
        self._transport.write("\r\n".join(lines).encode() + body[: len(body) - withhold])

    async def receive(self, answer):
        """Fills `answer` as data arrives, so that a partial answer can still be checked."""
        parser = httptools.HttpResponseParser(answer)
        while not answer.complete:
            answer.received_at, data = await self._received.get()
            if not data:
                raise ConnectionResetError("closed before the answer was complete")
            parser.feed_data(data)
            answer.status = parser.get_status_code()

    def close(self):
        if self._by_port.get(self._port) is self:  # once it has broken, its port can be reused
            del self._by_port[self._port]
        if self._transport:
            self._transport.abort()
        else:
            self._socket.close()
