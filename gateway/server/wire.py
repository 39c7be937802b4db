"""One caller's socket: bytes in and out, with back-pressure both ways. It knows no HTTP."""

import asyncio
import contextlib
import fcntl
import mmap
import socket
import struct
import sys
import termios
from collections.abc import Callable

from gateway.errors import HungUp
from gateway.tensors.tensor import Buffer

_READ_BYTES = 64 * 1024  # reading pauses while this much input waits
_SCRATCH = memoryview(bytearray(_READ_BYTES))  # shared, since each read is copied before the next
_NEVER_WRITTEN = mmap.mmap(-1, 4 * 2**20)  # Python wants a buffer to discard into; it takes no RAM


class Wire(asyncio.BufferedProtocol):
    space: memoryview | None = None  # while it has room, input goes straight there
    ended = False  # no more input will come
    draining = False  # the server wants the caller to go elsewhere
    on_hang_up: Callable[[], None] | None = None
    sent_ahead = 0  # how much of the next write the caller already has
    _paused = False
    _unread = (0, 0.0)  # bytes that the caller has yet to read, and since when

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport, self.socket = transport, transport.get_extra_info("socket")
        self.secure = bool(transport.get_extra_info("sslcontext"))
        self.peer = (transport.get_extra_info("peername") or ())[:2]
        self.input = bytearray()
        self.writable, self.lost, self._readable = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.space or _SCRATCH

    def buffer_updated(self, nbytes: int) -> None:
        if self.space:
            self.space = self.space[nbytes:]
        else:
            self.input += _SCRATCH[:nbytes]
            if len(self.input) >= _READ_BYTES and not self._paused:
                self._paused = True
                self.transport.pause_reading()
        self._readable.set()

    def eof_received(self) -> bool:
        self.ended = True
        self._readable.set()
        return not self.secure  # the event loop's TLS cannot stay half open

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = True
        self.input.clear()
        for event in (self.lost, self._readable, self.writable):
            event.set()
        if self.on_hang_up:
            self.on_hang_up()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self._unread = (0, 0.0)
        self.writable.set()

    def take(self, most: int) -> bytes:
        data = bytes(self.input if most >= len(self.input) else self.input[:most])
        del self.input[:most]
        if self._paused and len(self.input) < _READ_BYTES and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()
        return data

    async def more(self) -> None:
        """Waits for the next read. If there can be none, it closes the socket and raises."""
        if self.ended:
            self.transport.close()
            raise HungUp()
        self._readable.clear()
        await self._readable.wait()

    async def skip(self, count: int) -> None:
        while count := count - len(self.take(count)):
            if not (count := count - self._discard(min(count, len(_NEVER_WRITTEN)))):
                return
            await self.more()

    def _discard(self, most: int) -> int:
        """Has the kernel drop what has arrived, with no copy."""
        if self.secure or self.transport.is_closing() or sys.platform != "linux":
            return 0
        borrowed = socket.socket(self.socket.family, socket.SOCK_STREAM, 0, self.socket.fileno())
        try:
            return borrowed.recv_into(_NEVER_WRITTEN, most, socket.MSG_TRUNC)
        except OSError:  # nothing more has come; the transport notices any other trouble itself
            return 0
        finally:
            borrowed.detach()

    def write(self, first: Buffer, *more: Buffer) -> None:
        if self.sent_ahead:
            first, self.sent_ahead = first[self.sent_ahead :], 0
        if not self.transport.is_closing():
            self.transport.writelines((first, *more))

    def unread(self) -> int:
        """Includes the kernel's buffer, which hides megabytes of a slow reader's progress."""
        unread = self.transport.get_write_buffer_size()
        with contextlib.suppress(OSError, ValueError):  # the socket is closed
            queued = fcntl.ioctl(self.socket.fileno(), termios.TIOCOUTQ, bytes(4))
            unread += int.from_bytes(queued, sys.byteorder)
        return unread

    def stalled_for(self, now: float) -> float:
        """For how long the caller has read nothing, as far as calls of this method have seen."""
        if (unread := self.unread()) != self._unread[0]:
            self._unread = unread, now
        return now - self._unread[1]

    def reset(self) -> None:
        # Without this option, the kernel would keep what it has buffered, and go on offering it.
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()
