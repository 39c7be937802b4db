"""One gRPC call, and what the calls of one worker share."""

import asyncio
import contextlib
import math
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import grpc

from gateway.admission.budget import SMALL
from gateway.config.live import LiveSettings
from gateway.config.settings import Limits
from gateway.errors import HungUp, InvalidRequest, SlowBody, TooLarge
from gateway.frontends.grpc.arrivals import Arrivals
from gateway.frontends.grpc.connections import Connections
from gateway.frontends.grpc.unread import Unread
from gateway.frontends.grpc.uploads import Upload, Uploads
from gateway.frontends.http.headers import RequestHeaders
from gateway.runtime.background import BackgroundTasks
from gateway.triton.restrictions import Access
from gateway.worker import Worker

_CANCEL_FOLLOWS_WITHIN = 0.1
_FRAMING = 1024  # more than most messages take on the wire for their headers and frames


@dataclass(slots=True)
class Shared:
    worker: Worker
    settings: LiveSettings
    arrivals: Arrivals
    connections: Connections
    uploads: Uploads
    unread: Unread
    requests: BackgroundTasks = field(default_factory=BackgroundTasks)
    last_call_at: float = 0.0
    closing: asyncio.Event | None = None  # exists while replies are held back; see GrpcServer
    draining: asyncio.Event = field(default_factory=asyncio.Event)


class Call(RequestHeaders):
    """`rpc` is gRPC's ServicerContext."""

    def __init__(self, shared: Shared, rpc: Any) -> None:
        lines = [
            (key.encode(), value.encode())
            for key, value in rpc.invocation_metadata()
            if type(value) is str
        ]
        RequestHeaders.__init__(self, lines)
        self.shared, self.rpc = shared, rpc
        self.authorization = self.headers.get(b"authorization", b"")
        self.peer: str = rpc.peer()
        self.connection = shared.connections.get(self.peer)
        self.handler: Any = asyncio.current_task()
        self.tenant, self._last_was_small = "", False
        self.reading: asyncio.Task[None] | None = None
        self.timeout: float | None = rpc.time_remaining()
        shared.last_call_at = now = monotonic()
        self.expires_at = math.inf if self.timeout is None else now + self.timeout

    def access(self) -> Access:
        cluster, settings = self.shared.worker.cluster, self.shared.settings.current
        return cluster.access(settings, lambda name: self.values(name.encode()))

    def belongs_to(self, tenant: str) -> None:
        self.tenant, connection = tenant, self.connection
        if connection.tenant != tenant:
            connection.tenant, connection.shared = tenant, bool(connection.tenant)

    def upload(self, is_stream: bool = False) -> Upload:
        """The block in which to wait for a turn, and to read."""
        return Upload(
            self.shared.uploads, self.connection, self.tenant, is_stream, self._last_was_small
        )

    async def next_message(self) -> Any:
        """gRPC would never free the message of a cancelled read, so the read has its own task."""
        message: asyncio.Future[Any] = asyncio.Future()
        self.reading = asyncio.create_task(self._receive(message))
        return await message

    async def _receive(self, message: asyncio.Future[Any]) -> None:
        try:
            data = await self.rpc.read()
        except grpc.aio.BaseError:
            if not message.done():
                message.set_exception(HungUp())
            return
        self.connection.arriving -= len(data) + _FRAMING
        self._last_was_small = len(data) <= SMALL
        if not message.done():
            message.set_result(data)

    async def hold_reply(self, closing: asyncio.Event) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(self.expires_at - monotonic(), 60) / 2):
                await closing.wait()

    async def read(self, limits: Limits) -> bytes:
        """For a call that has one message."""
        data: bytes = await self.next_message()
        if data is grpc.aio.EOF:
            # A cancelled call ends its input too, a moment before gRPC says that it was cancelled.
            await asyncio.sleep(_CANCEL_FOLLOWS_WITHIN)
            raise InvalidRequest("the call has no message; send one")
        check_size(data, limits)
        return data

    async def read_in_time(self, limits: Limits) -> bytes:
        """For a call that has no deadline of the gateway's."""
        try:
            async with asyncio.timeout(limits.upload_timeout_ms / 1000):
                return await self.read(limits)
        except TimeoutError:
            raise SlowBody("the upload stalled (limits.upload_timeout_ms)") from None


def check_size(data: bytes, limits: Limits) -> None:
    if len(data) > limits.max_body_bytes:
        raise TooLarge(
            f"the message is larger than {int(limits.max_body_bytes)} bytes "
            "(limits.max_body_bytes); send less in one request, or raise the limit"
        )
