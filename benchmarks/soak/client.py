"""An HTTP client that knows each of its connections by port, to tell whose worker was killed."""

import asyncio
import socket
from dataclasses import dataclass, field
from time import monotonic

import httptools


@dataclass
class Answer:
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False
    began: float = 0.0
    last_event_at: float = 0.0
    longest_gap: float = 0.0  # between two events of a stream

    def on_headers_complete(self):
        self.began = monotonic()

    def on_header(self, name, value):
        self.headers[name.decode().title()] = value.decode()

    def on_body(self, data):
        self.body += data
        if b"data: " in data:
            now = monotonic()
            self.longest_gap = max(self.longest_gap, now - (self.last_event_at or self.began))
            self.last_event_at = now

    def on_message_complete(self):
        self.complete = True


class Connection:
    def __init__(self, by_port):
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._socket.bind(("127.0.0.1", 0))  # so that the port is known before a worker accepts
        self._port = self._socket.getsockname()[1]
        self._by_port = by_port
        self._writer = None
        self.worker_was_killed = False
        by_port[self._port] = self

    async def open(self, port):
        await asyncio.get_running_loop().sock_connect(self._socket, ("127.0.0.1", port))
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)

    def send(self, method, path, headers, body=b"", withhold=0):
        """`withhold` bytes at the end of the body are declared and never sent."""
        headers = {"Host": "soak", "Content-Length": len(body), **headers}
        lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        if self._writer.is_closing():
            raise ConnectionResetError("closed while idle")
        self._writer.write("\r\n".join(lines).encode() + body[: len(body) - withhold])

    async def receive(self, answer):
        """Fills `answer` as it comes, so that what preceded a break can still be checked."""
        parser = httptools.HttpResponseParser(answer)
        while not answer.complete:
            if not (data := await self._reader.read(2**20)):
                raise ConnectionResetError("closed before the answer was complete")
            parser.feed_data(data)
            answer.status = parser.get_status_code()

    def close(self):
        del self._by_port[self._port]
        if self._writer:
            self._writer.transport.abort()
        else:
            self._socket.close()
