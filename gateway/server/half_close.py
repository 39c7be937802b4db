"""Tells a caller that has only finished sending, as `nc -N` does, from one that has hung up.

Both arrive as the end of the input. They differ only once something is written: a caller that
has gone answers with a reset. So the first bytes of the reply, which never vary, are sent ahead.
There are several probes, because a TCP proxy learns of a hang-up from one and reports it after
the next.
"""

import asyncio
import socket
from collections.abc import Callable, Sequence

from gateway.tensors.tensor import Buffer

_REPLY_START = b"HTTP/1.1 "
_INTERIM_REPLY = b"HTTP/1.1 100 Continue\r\n\r\n"
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25


class HalfClosedTransport:
    """Probes the caller, and leaves out of the next reply what the probes have already sent."""

    def __init__(
        self, transport: asyncio.Transport, between_replies: Callable[[], bool], interim: bool
    ) -> None:
        """With `interim`, the first probe is a whole interim reply.

        HAProxy reports a hang-up by half-closing, and passes nothing less on to its client.
        """
        self._transport = transport
        self._socket = transport.get_extra_info("socket")
        self._between_replies = between_replies
        self._ahead = 0  # how much of _REPLY_START has been sent
        self.close = transport.close
        if interim and between_replies():
            transport.write(_INTERIM_REPLY)
        self._probe(_FIRST_PAUSE)

    def _probe(self, pause: float) -> None:
        transport = self._transport
        if not transport.is_closing() and self._between_replies():
            byte = _REPLY_START[self._ahead : self._ahead + 1]
            self._ahead += len(byte)
            transport.write(byte)
        if transport.is_closing():
            return
        # The event loop no longer reads this socket, so it would not see the reset.
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            transport.abort()
        else:
            next_pause = min(2 * pause, _LONGEST_PAUSE)
            asyncio.get_running_loop().call_later(pause, self._probe, next_pause)

    def write(self, data: Buffer) -> None:
        self.writelines([data])

    def writelines(self, pieces: Sequence[Buffer]) -> None:
        ahead, self._ahead = self._ahead, 0
        self._transport.writelines([memoryview(pieces[0])[ahead:], *pieces[1:]])
