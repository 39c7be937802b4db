"""Accepts every connection that is waiting, each time the event loop looks.

uvloop takes one for each turn of the loop. Under a flood, when turns are long, the rest would
wait in the kernel, where admission cannot see them and health checks queue behind them.

It also takes what waits at other workers' sockets. The callers of one that is dead or stuck would
otherwise miss their deadlines, and then fall on its successor all at once.
"""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable, Sequence

from gateway.runtime.background import BackgroundTasks
from gateway.server.socket_reader import SocketReader
from gateway.telemetry.logs import log

_AT_ONCE = 1024
_STAND_IN_EVERY = 0.05
_WAIT_FOR_A_FIRST_START = 5.0
_TLS_HANDSHAKE = 10.0


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        others: Sequence[socket.socket],
        protocol: Callable[[], SocketReader],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener = listener
        self._others = others
        self._protocol = protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._background = BackgroundTasks()
        self._began, self._closed = self._loop.time(), False
        listener.setblocking(False)
        self._listen()
        self._timer = self._loop.call_later(_STAND_IN_EVERY, self._keep_standing_in)

    def close(self) -> None:
        self._closed = True
        self._timer.cancel()
        self._accept()  # closing would reset whoever has already connected
        self._stand_in()
        self._loop.remove_reader(self._listener.fileno())

    async def wait_closed(self) -> None:
        await self._background.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            self._take_from(self._listener)
        except OSError as error:  # out of descriptors
            log.error("accepting no connections for a second: %s", error.strerror)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(1, self._listen)

    def _keep_standing_in(self) -> None:
        if self._others:
            self._timer = self._loop.call_later(_STAND_IN_EVERY, self._keep_standing_in)
            self._stand_in()

    def _stand_in(self) -> None:
        for listener in self._others:
            # It blocks, for all processes, until its first worker is up. That one is given some
            # time, or the quickest to start would keep every early connection.
            if os.get_blocking(listener.fileno()):
                if self._loop.time() < self._began + _WAIT_FOR_A_FIRST_START:
                    continue
                listener.setblocking(False)
            with contextlib.suppress(OSError):  # `_accept` reports a lack of descriptors
                self._take_from(listener)

    def _take_from(self, listener: socket.socket) -> None:
        for _ in range(_AT_ONCE):
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            self._background.start(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the caller left, or does not speak TLS
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _, reader = await self._loop.connect_accepted_socket(
                self._protocol,
                connection,
                ssl=self._tls,
                ssl_handshake_timeout=_TLS_HANDSHAKE if self._tls else None,
            )
            if self._closed:  # too late for the server, which has told all that it knew of
                reader.connection.shutdown()
