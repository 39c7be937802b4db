"""Tells a caller that has only finished sending, as `nc -N` does, from one that has hung up.

Both arrive as the end of the input. They differ only once something is written: a caller that
has gone answers with a reset. So the gateway probes, with bytes that change nothing: the first of
the status line, which never vary, or in a stream a leading zero for the next chunk's size.
"""

import asyncio
import socket
from collections.abc import Callable, Sequence

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from gateway.tensors.tensor import Buffer

_REPLY_START = b"HTTP/1.1"
# Several, because a TCP proxy learns of a hang-up from one probe and reports it after a later one.
_PROBES = len(_REPLY_START)
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.25


class HalfClosedTransport:
    """Probes the caller, and leaves out of the next reply what the probes have already sent."""

    def __init__(
        self, transport: asyncio.Transport, running: Callable[[], RequestResponseCycle]
    ) -> None:
        self._transport = transport
        self._running = running
        self._probes_left = _PROBES
        self._ahead = 0  # how much of _REPLY_START has been sent
        self.close = transport.close
        self._watch(_FIRST_PAUSE)

    def _watch(self, pause: float) -> None:
        transport = self._transport
        if self._probes_left and not transport.is_closing():
            self._probe(self._running())
        if transport.is_closing():
            return
        # The event loop no longer reads this socket, so it would not see the reset.
        if transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            transport.abort()
        else:
            next_pause = min(2 * pause, _LONGEST_PAUSE)
            asyncio.get_running_loop().call_later(pause, self._watch, next_pause)

    def _probe(self, cycle: RequestResponseCycle) -> None:
        self._probes_left -= 1
        if not cycle.response_started:
            self._transport.write(_REPLY_START[self._ahead : self._ahead + 1])
            self._ahead += 1
        elif cycle.chunked_encoding and not cycle.response_complete:
            self._transport.write(b"0")

    def write(self, data: Buffer) -> None:
        self.writelines([data])

    def writelines(self, pieces: Sequence[Buffer]) -> None:
        ahead, self._ahead = self._ahead, 0
        self._transport.writelines([memoryview(pieces[0])[ahead:], *pieces[1:]])
