"""Reads from a caller's socket into a scratch buffer, or straight into a request's buffer."""

import asyncio
import mmap
import socket
import sys

from gateway.server.connection import Connection

# All connections share this buffer. That is safe: each read is parsed or copied before the next.
_SCRATCH = memoryview(bytearray(256 * 1024))
# Reads for the parser are short, because it copies the part of a long body that it is given.
_PARSER_BUFFER = _SCRATCH[: 64 * 1024]
_NEVER_WRITTEN = mmap.mmap(-1, 4 * 2**20)  # Python wants a buffer to discard into; it takes no RAM


class SocketReader(asyncio.BufferedProtocol):
    """Wraps uvicorn's protocol. Without it, uvloop would copy each read into a new `bytes`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._zero_copy = connection.zero_copy

    def get_buffer(self, sizehint: int) -> memoryview:
        if upload := self._zero_copy.upload:
            if upload.cycle.response_complete and self._can_discard():
                return _SCRATCH[:1]  # `buffer_updated` discards the rest
            return upload.space or _SCRATCH[: upload.left]
        return _PARSER_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        upload = self._zero_copy.upload
        if upload is None:
            self.connection.data_received(_SCRATCH[:nbytes])
            return
        upload.left -= nbytes
        if upload.space:
            upload.space = upload.space[nbytes:]
            upload.on_progress(nbytes)
        elif not upload.cycle.response_complete:
            self.connection.on_body(bytes(_SCRATCH[:nbytes]))
        elif upload.left and self._can_discard():
            upload.left -= self._discard(min(upload.left, len(_NEVER_WRITTEN)))
        if not upload.left:
            self._zero_copy.upload = None
            self.connection.on_message_complete()

    def _can_discard(self) -> bool:
        return sys.platform == "linux" and self.connection.scheme == "http"

    def _discard(self, most: int) -> int:
        """Has the kernel drop the bytes of a refused body that have arrived, with no copy."""
        own = self.connection.transport.get_extra_info("socket")
        borrowed = socket.socket(own.family, socket.SOCK_STREAM, 0, own.fileno())
        try:
            return borrowed.recv_into(_NEVER_WRITTEN, most, socket.MSG_TRUNC)
        except OSError:  # nothing more has come; the transport notices any other trouble itself
            return 0
        finally:
            borrowed.detach()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.connection.connection_made(transport)  # type: ignore[arg-type]

    def eof_received(self) -> bool:
        return self.connection.end_of_input()

    def connection_lost(self, exc: Exception | None) -> None:
        self.connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self.connection.pause_writing()

    def resume_writing(self) -> None:
        self.connection.resume_writing()
