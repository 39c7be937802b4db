"""Watches how fast a caller takes its responses, and drops one that holds memory for too long."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from time import monotonic
from urllib.parse import unquote

import psutil

from gateway.admission.budget import SMALL, TINY
from gateway.admission.transfers import Transfer
from gateway.context import RequestContext
from gateway.frontends.grpc.call import Call

# gRPC shows no progress within a message, so a caller gets the time that these rates would take.
_USUAL_BYTES_PER_SECOND = 8e6  # then it may be dropped if others need its memory
_LEAST_BYTES_PER_SECOND = 128e3  # then limits.download_timeout_ms begins


class Download:
    """The responses of one call, which are written one at a time."""

    def __init__(self, call: Call, on_drop: Callable[[], None]) -> None:
        self._call, self._on_drop = call, on_drop
        self._size = 0  # of the message that is being written
        self._since = monotonic()  # when that write began, or the last one ended
        self._moved = 0.0  # until then
        self._model = ""
        self._dropped = False

    def holding(self, context: RequestContext) -> contextlib.AbstractContextManager[None]:
        """For the time in which this request's response waits for the caller."""
        if context.claim.total <= TINY:
            return contextlib.nullcontext()
        transfer = Transfer(context.claim, self._progress, self._drop)
        return self._call.shared.worker.budget.transfers.watch(transfer)

    @contextlib.contextmanager
    def writing(self, context: RequestContext, size: int) -> Iterator[None]:
        self._moved, self._since, self._size = self._progress(), monotonic(), size
        self._model = context.model_name
        limit = context.settings.limits.download_timeout_ms / 1000 + size / _LEAST_BYTES_PER_SECOND
        timer = asyncio.get_running_loop().call_later(limit, self._drop)
        try:
            yield
        finally:
            timer.cancel()
            self._moved, self._since, self._size = self._moved + size, monotonic(), 0

    def _progress(self) -> int:
        """Time with nothing to write counts as progress: the caller is then not the one to wait."""
        assumed = (monotonic() - self._since) * _USUAL_BYTES_PER_SECOND
        return int(self._moved + (min(assumed, self._size) if self._size else assumed))

    def _drop(self) -> None:
        if self._dropped:
            return
        self._dropped, shared = True, self._call.shared
        shared.worker.metrics.dropped_replies(self._model).inc()
        if self._size > SMALL and (port := shared.settings.current.grpc_port):
            shared.requests.start(asyncio.to_thread(_disconnect, port, self._call.peer))
        self._on_drop()


def _disconnect(port: int, peer: str) -> None:
    """gRPC's Python server cannot cancel a call. It frees an unread message with the connection."""
    host, _, peer_port = unquote(peer).partition(":")[2].rpartition(":")
    hosts = (host.strip("[]"), f"::ffff:{host}")
    for found in psutil.Process().net_connections("tcp"):
        theirs = found.raddr and found.raddr.ip in hosts and str(found.raddr.port) == peer_port
        if theirs and found.laddr and found.laddr.port == port:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(found.fd)) as connection:
                if connection.getpeername()[:2] == found.raddr:  # the descriptor was not reused
                    connection.shutdown(socket.SHUT_RDWR)
