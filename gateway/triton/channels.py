"""The long-lived connections from one worker to one Triton."""

import asyncio
import codecs
import contextlib
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from gateway.config.settings import TritonTls
from gateway.errors import SetupError

_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Triton's error messages travel as metadata, and may hold a long traceback.
    ("grpc.max_metadata_size", 2**20),
    ("grpc.use_local_subchannel_pool", 1),  # otherwise all channels would share one connection
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.enable_http_proxy", 0),
    # Triton allows one ping every 300 s, and only while a call is in progress.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
)
_BACKOFF_MS = 100  # at most, and longer where several channels are trying
_RECONNECT_TIMEOUT = 0.25
_LAST_CALLS_END_WITHIN = 600.0  # on a connection that a stopping Triton has kept open for them
_CONNECTING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)
_ROTATE_AFTER_BYTES = 64 * 1024
_CALL_BYTES = 1024  # each call counts as this many bytes on top of its tensors


@dataclass(eq=False, slots=True)
class Channel:
    connection: Any
    stub: Any
    # A channel connects again only when asked, so this grows whenever its connection was replaced.
    times_unready: int = 0

    @property
    def ready(self) -> bool:
        if self.connection.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY:
            return True
        self.times_unready += 1
        return False


class Channels:
    """Create this after the fork, on the event loop that will use it."""

    def __init__(self, address: str, name: str, count: int, tls: TritonTls) -> None:
        options = *_OPTIONS, ("grpc.max_reconnect_backoff_ms", _BACKOFF_MS * min(count, 4))

        def connect() -> Any:
            if not tls.in_use:
                return grpc.aio.insecure_channel(address, options)
            # The address is an IP, but the certificate names the host that resolved to it.
            server_name = ("grpc.ssl_target_name_override", tls.server_name or name)
            return grpc.aio.secure_channel(address, credentials(tls), (*options, server_name))

        self._connect = connect
        self._channels = deque(self._new_channel() for _ in range(count))
        self._bytes_since_rotation = 0

    def _new_channel(self) -> Channel:
        return Channel(connection := self._connect(), GRPCInferenceServiceStub(connection))

    async def skip_backoff(self) -> None:
        """For when Triton is known to be back. gRPC can do that only with a new channel."""
        waiting = self._channels[0]
        if waiting.connection.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            self._channels[0] = self._new_channel()
            self._channels[0].connection.get_state(try_to_connect=True)
            await waiting.connection.close(grace=_LAST_CALLS_END_WITHIN)

    def take(self, size: int) -> Channel | None:
        """Round-robin by bytes, not by call, so that consecutive small calls share system calls."""
        self._bytes_since_rotation += size + _CALL_BYTES
        if self._bytes_since_rotation < _ROTATE_AFTER_BYTES and self._channels[0].ready:
            return self._channels[0]
        self._bytes_since_rotation = size  # after a large call, the next call rotates again
        return self.next_ready()

    def next_ready(self) -> Channel | None:
        for _ in range(len(self._channels)):
            self._channels.rotate()
            if self._channels[0].ready:
                return self._channels[0]
        return None

    async def reconnected(self) -> Channel | None:
        """With --grpc-max-connection-age, a healthy Triton closes connections too."""
        connection = self._channels[0].connection
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RECONNECT_TIMEOUT):
                while (state := connection.get_state(try_to_connect=True)) in _CONNECTING:
                    await connection.wait_for_state_change(state)
        return self.next_ready()

    def next_for_control(self) -> Channel:
        """A channel for a call other than inference. Also makes every idle channel connect."""
        ready = [channel.ready for channel in self._channels]
        return (self.next_ready() if any(ready) else None) or self._channels[0]

    async def close(self) -> None:
        for channel in self._channels:
            await channel.connection.close()


def read_pem(path: Path) -> bytes:
    """Python's ssl module skips a byte order mark, and gRPC does not."""
    return path.read_bytes().replace(codecs.BOM_UTF8, b"")


def credentials(tls: TritonTls) -> Any:
    def read(path: Path | None) -> bytes | None:
        try:
            return read_pem(path) if path else None
        except OSError as error:
            raise SetupError(f"triton_tls: cannot read {path}: {error.strerror}") from None

    return grpc.ssl_channel_credentials(read(tls.ca_file), read(tls.key_file), read(tls.cert_file))
