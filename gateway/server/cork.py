"""Joins the writes of one reply, as TCP_CORK would, so that they cost one system call."""

import asyncio

from gateway.server.half_close import HalfClosedTransport
from gateway.tensors.tensor import Buffer


class CorkedTransport:
    """The part of a transport through which uvicorn writes a reply."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.target: asyncio.Transport | HalfClosedTransport = transport
        self._held: list[Buffer] | None = None
        self.is_closing = transport.is_closing

    def cork(self) -> None:
        self._held = []

    def uncork(self) -> None:
        held, self._held = self._held, None
        if held and not self.is_closing():
            self.target.writelines(held)

    def write(self, data: Buffer) -> None:
        if self._held is None:
            self.target.write(data)
        else:
            self._held.append(data)

    def close(self) -> None:
        self.uncork()
        self.target.close()
