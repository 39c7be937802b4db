"""Slows callers down while the event loop is too busy to see what they send. Only on Linux.

gRPC's threads receive at full speed while the loop copies one large message, which can be long
enough for ten more to arrive. So a thread watches, and narrows the connections' TCP windows.

The thread keeps to calls that hold the GIL. Each of the others would wait for the busy loop.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gateway.frontends.grpc.connections import Connections, borrowed

_WINDOW_CLAMP = getattr(socket, "TCP_WINDOW_CLAMP", 0)
_SO_PEERNAME = 28
NARROW = 1  # the kernel takes its least, about a kilobyte
# A window that has been offered cannot be taken back, so it stays modest while more may come.
_MODEST, _MODEST_FOR = 256 * 1024, 5.0
_LOOK_EVERY = 0.02


class Brake:
    def __init__(self, connections: Connections, is_needed: Callable[[], bool]) -> None:
        """`is_needed` is called in the thread."""
        self._connections, self._is_needed = connections, is_needed
        self._ports: set[int] = set()  # of the callers that were looked for
        self._narrowed: dict[tuple[int, int], int] = {}  # each descriptor and port's old window
        self._watching = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, on: bool) -> None:
        if not on:
            self._watching.clear()
        elif _WINDOW_CLAMP and not self._watching.is_set():
            self._watching.set()
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="grpc-brake", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        modest_until = 0.0
        while self._ports or self._watching.wait():
            time.sleep(_LOOK_EVERY)
            with contextlib.suppress(OSError):  # out of descriptors; the next look may work
                if self._watching.is_set() and self._is_needed():
                    modest_until = time.monotonic() + _MODEST_FOR
                    self.apply(NARROW)
                else:
                    self.apply(_MODEST if time.monotonic() < modest_until else None)

    def apply(self, most: int | None) -> None:
        """None restores the windows. A limit must be repeated, since the kernel can undo it."""
        if most and (ports := self._connections.ports()) - self._ports:
            table_size = Path("/proc/self/status").read_bytes().split(b"FDSize:")[1].split()[0]
            for descriptor in range(int(table_size)):
                with contextlib.suppress(OSError), borrowed(descriptor) as each:
                    if (port := _peer_port(each)) in ports:
                        window = each.getsockopt(socket.IPPROTO_TCP, _WINDOW_CLAMP)
                        self._narrowed.setdefault((descriptor, port), window)
            self._ports = ports
        for (descriptor, port), window in self._narrowed.items():
            with contextlib.suppress(OSError), borrowed(descriptor) as each:
                if _peer_port(each) == port:  # the descriptor was not reused
                    each.setsockopt(socket.IPPROTO_TCP, _WINDOW_CLAMP, most or window)
        if not most:
            self._ports, self._narrowed = set(), {}


def _peer_port(connection: socket.socket) -> int:
    return int.from_bytes(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, 4)[2:])
