"""Accepts all waiting connections on each turn of the event loop.

uvloop accepts only one a turn. Under a flood, turns are long, so the rest would wait in the
kernel. Admission cannot see them there, and health checks would queue behind them.

A worker also steals connections that wait at other workers' sockets. Otherwise the callers of a
dead or stuck worker would miss their deadlines, and then hit its replacement all at once.
"""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable, Sequence

from gateway.runtime.background import BackgroundTasks
from gateway.server.connection import Connection
from gateway.telemetry.logs import log

_MAX_ACCEPTS_PER_TURN = 1024
_STEAL_AFTER = 0.04
_FIRST_START_GRACE = 5.0
_TLS_HANDSHAKE_TIMEOUT = 10.0


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        others: Sequence[socket.socket],
        protocol: Callable[[], Connection],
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
        self._timer: asyncio.TimerHandle | None = None
        self._watch_others()

    def close(self) -> None:
        self._closed = True
        self._stop_watching_others()
        self._accept()  # closing the socket would reset the connections in its backlog
        self._steal_connections()
        self._loop.remove_reader(self._listener.fileno())

    async def wait_closed(self) -> None:
        await self._background.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            self._accept_from(self._listener)
        except OSError as error:  # out of descriptors
            log.error("accepting no connections for a second: %s", error.strerror)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(1, self._listen)

    def _watch_others(self) -> None:
        if any(os.get_blocking(listener.fileno()) for listener in self._others):
            self._steal_later()  # watching it would end its blocking mode, which is a sign
            return
        for listener in self._others:
            self._loop.add_reader(listener.fileno(), self._steal_later)

    def _stop_watching_others(self) -> None:
        if self._timer:
            self._timer.cancel()
        for listener in self._others:
            self._loop.remove_reader(listener.fileno())

    def _steal_later(self) -> None:
        """A connection has come to another worker, which has the first chance at it."""
        self._stop_watching_others()
        self._timer = self._loop.call_later(_STEAL_AFTER, self._steal_and_watch)

    def _steal_and_watch(self) -> None:
        self._steal_connections()
        self._watch_others()

    def _steal_connections(self) -> None:
        for listener in self._others:
            # A socket is in blocking mode, in every process, until its first worker has started.
            # Give that worker time, or the first worker up would keep all the early connections.
            if os.get_blocking(listener.fileno()):
                if self._loop.time() < self._began + _FIRST_START_GRACE:
                    continue
                listener.setblocking(False)
            with contextlib.suppress(OSError):  # `_accept` reports a lack of descriptors
                self._accept_from(listener)

    def _accept_from(self, listener: socket.socket) -> None:
        for _ in range(_MAX_ACCEPTS_PER_TURN):
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            self._background.start(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the caller left, or does not speak TLS
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            protocol = self._protocol()  # under TLS, uvloop returns its own in place of this
            await self._loop.connect_accepted_socket(
                lambda: protocol,
                connection,
                ssl=self._tls,
                ssl_handshake_timeout=_TLS_HANDSHAKE_TIMEOUT if self._tls else None,
            )
            if self._closed:  # the server's shutdown began before it knew of this connection
                protocol.shut_down()
