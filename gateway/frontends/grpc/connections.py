"""What gRPC's Python server does not tell about its connections, found out from their sockets."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from urllib.parse import unquote

_BYTES_RECEIVED = struct.Struct("128xQ")  # of Linux's tcp_info
_FEW = 1024  # so many closed connections may be remembered, beside as many as were open


@dataclass(eq=False, slots=True)
class Connection:
    address: tuple[str, int]  # the caller's
    tenant: str = ""  # the last that used it
    shared: bool = False  # another has used it too, as happens behind a proxy
    arriving: int = 0  # at most so many bytes have come, and are not yet part of a whole message
    received: int = 0  # by the last count, which is when `arriving` was right
    grew_at: float = 0.0


class Connections:
    def __init__(self, port: int) -> None:
        self._port = port
        self._by_peer: dict[str, Connection] = {}
        self._count_at_size = _FEW

    def get(self, peer: str) -> Connection:
        if not (connection := self._by_peer.get(peer)):
            if len(self._by_peer) >= self._count_at_size:
                self.count()
            host, _, port = unquote(peer).partition(":")[2].rpartition(":")
            address = _plain(host.strip("[]")), int(port or 0)
            connection = self._by_peer[peer] = Connection(address)
        return connection

    def count(self) -> list[Connection]:
        """Adds what each connection has received to its `arriving`. Returns those that are open."""
        totals, now = {address: _received(each) for address, each in self._sockets()}, monotonic()
        self._by_peer = {p: each for p, each in self._by_peer.items() if each.address in totals}
        self._count_at_size = 2 * len(self._by_peer) + _FEW
        for each in self._by_peer.values():
            total = totals[each.address]
            if total < each.received:  # a new connection from the same port
                each.received = 0
            if total > each.received:
                each.grew_at = now
            each.arriving, each.received = max(each.arriving + total - each.received, 0), total
        return list(self._by_peer.values())

    def close(self, connection: Connection) -> None:
        for address, each in self._sockets():
            if address == connection.address:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def ports(self) -> set[int]:
        """The callers'. Any thread may ask."""
        return {each.address[1] for each in list(self._by_peer.values())}

    def _sockets(self) -> Iterator[tuple[tuple[str, int], socket.socket]]:
        for name in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError), borrowed(int(name)) as found:
                is_ip = found.family in (socket.AF_INET, socket.AF_INET6)
                if is_ip and found.getsockname()[1] == self._port:
                    host, port = found.getpeername()[:2]
                    yield (_plain(host), port), found


@contextlib.contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Not a duplicate: the descriptor may be a file's, and closing one would release its locks."""
    found = socket.socket(fileno=descriptor)
    try:
        yield found
    finally:
        found.detach()


def _plain(host: str) -> str:
    return host.removeprefix("::ffff:").partition("%")[0]


def _received(connection: socket.socket) -> int:
    """0 where the system does not count."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            return int(_BYTES_RECEIVED.unpack(info)[0])
    return 0
