"""The ASGI extension of `serve`: it reads long bodies, reports hang-ups and joins writes."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Callable
from dataclasses import dataclass

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from gateway.errors import HungUp
from gateway.server.cork import CorkedTransport


@dataclass(slots=True)
class LongBody:
    """The rest of a long body of known length, which need not pass through the HTTP parser."""

    cycle: RequestResponseCycle
    left: int
    space: memoryview | None = None  # where it goes, once the request has called `fill`
    on_progress: Callable[[int], None] = lambda _: None


class UvicornZeroCopy:
    """One for each connection. `cycle` is uvicorn's record of the request that is running."""

    cycle: RequestResponseCycle
    transport: asyncio.Transport
    writes: CorkedTransport
    upload: LongBody | None = None
    on_hang_up: Callable[[], None] | None = None

    @property
    def uploading(self) -> bool:
        return self.upload is not None and self.upload.cycle is self.cycle

    async def fill(self, space: memoryview, on_progress: Callable[[int], None]) -> None:
        cycle, upload = self.cycle, self.upload
        assert upload
        cycle.message_event.set()  # makes `receive` return what has come so far, at once
        first = await cycle.receive()
        if first["type"] == "http.request":
            space[: -upload.left] = first["body"]
            upload.space, upload.on_progress = space[-upload.left :], on_progress
            try:
                await cycle.message_event.wait()
            finally:
                upload.space = None
        if upload.left:
            raise HungUp()

    def unread(self) -> int:
        """Includes the kernel's buffer, which hides megabytes of a slow reader's progress."""
        unread = self.transport.get_write_buffer_size()
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the socket is closed
            descriptor = self.transport.get_extra_info("socket").fileno()
            queued = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            unread += int.from_bytes(queued, sys.byteorder)
        return unread

    def abort(self) -> None:
        # Without this option, the kernel would keep what it has buffered, and go on offering it.
        with contextlib.suppress(AttributeError, OSError):
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def watch(self, on_hang_up: Callable[[], None] | None) -> None:
        self.on_hang_up = on_hang_up
        if on_hang_up and self.cycle.disconnected:
            on_hang_up()
