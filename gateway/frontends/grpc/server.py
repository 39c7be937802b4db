"""One worker's gRPC server. All workers listen on the same port, with SO_REUSEPORT."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from functools import partial
from time import monotonic
from typing import Any

import grpc

from gateway.config.live import LiveSettings
from gateway.config.settings import MIB, Settings
from gateway.errors import SetupError
from gateway.frontends.grpc import control, reflection
from gateway.frontends.grpc.arrivals import Arrivals, busy_seconds
from gateway.frontends.grpc.call import Shared
from gateway.frontends.grpc.connections import Connections
from gateway.frontends.grpc.health import Health
from gateway.frontends.grpc.inference import SERVICE, model_infer
from gateway.frontends.grpc.stream import model_stream_infer
from gateway.frontends.grpc.unread import Unread
from gateway.frontends.grpc.uploads import Uploads
from gateway.runtime.addresses import listen_address
from gateway.runtime.background import BackgroundTasks
from gateway.triton.channels import read_pem
from gateway.worker import Worker

MAX_METADATA_BYTES = 16 * 1024
MAX_CALLS_PER_CONNECTION = 1024

_OPTIONS = (
    ("grpc.so_reuseport", 1),
    ("grpc.enable_channelz", 0),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION),
    # What a caller may send on a call before the gateway reads it. gRPC's default is 4 MB.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MIB),
    ("grpc.http2.max_frame_size", MIB),
    # Past these, gRPC cancels the calls of a burst that the event loop has yet to take.
    ("grpc.server.max_pending_requests", 16 * 1024),
    ("grpc.server.max_pending_requests_hard_limit", 32 * 1024),
    ("grpc.server_handshake_timeout_ms", 10_000),
    # Callers may ping as often as they like. Our own pings find callers that have vanished.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
)
# A message that is a little too large gets our own error. gRPC itself refuses a larger one, unread.
_SIZE_SLACK = MIB
_FOLLOW_SETTINGS_EVERY = 0.5
_LAST_WORDS = 1.0  # seconds in which the requests that were cut off get their errors
_LULL, _LONGEST_HOLD = 0.1, 0.5
_FOR_EVER = 1e9
_OR_ANOTHER_KEY = (
    ". If the port is free, gRPC cannot use the files under tls; use an RSA, P-256 or P-384 key"
)


class GrpcServer:
    def __init__(self, worker: Worker, settings: LiveSettings) -> None:
        arrivals = Arrivals(monotonic, busy_seconds, asyncio.get_running_loop().call_later)
        connections = Connections(settings.current.grpc_port or 0)
        uploads = Uploads(worker.budget, settings, connections)
        unread = Unread(worker.budget, connections)
        self._shared = Shared(worker, settings, arrivals, connections, uploads, unread)
        self._first = settings.current  # the address and TLS change only with a restart
        self._handlers = _handlers(self._shared)
        self._background = BackgroundTasks()
        self._servers: list[Any] = []  # the last one listens; any others finish their calls
        self._size_limit = 0
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._credentials = _credentials(self._first)
        await self._follow_size_limit()
        self._background.repeat("gRPC size limit", _FOLLOW_SETTINGS_EVERY, self._follow_size_limit)

    async def _follow_size_limit(self) -> None:
        """gRPC fixes its limit when a server is made. So a higher one needs a new server."""
        limits = self._shared.settings.current.limits
        wanted = min(int(limits.max_body_bytes) + _SIZE_SLACK, 2**31 - 1)
        if wanted <= self._size_limit:
            return
        options = (*_OPTIONS, ("grpc.max_receive_message_length", wanted))
        server = grpc.aio.server(handlers=self._handlers, options=options)
        self._bind(server)
        await server.start()
        self._servers.append(server)
        self._size_limit = wanted
        if len(self._servers) > 1:
            self._background.start(self._retire(self._servers[-2]))

    def _bind(self, server: Any) -> None:
        host, port = self._first.host, self._first.grpc_port or 0
        try:
            family, (ip, _) = listen_address(host, port)
            address = f"[{ip}]:{port}" if family == socket.AF_INET6 else f"{ip}:{port}"
            if self._credentials:
                server.add_secure_port(address, self._credentials)
            else:
                server.add_insecure_port(address)
        except (OSError, RuntimeError):
            # gRPC reports a certificate that it cannot use in the same way as a port in use.
            or_tls = _OR_ANOTHER_KEY if self._credentials else ""
            raise SetupError(
                f"cannot listen on {host}:{port} for gRPC; choose another grpc_port{or_tls}"
            ) from None

    async def _retire(self, server: Any) -> None:
        async with self._between_calls():
            stopped = self._background.start(server.stop(_FOR_EVER))
        await stopped
        self._servers.remove(server)

    @contextlib.asynccontextmanager
    async def _between_calls(self) -> AsyncIterator[None]:
        """A server that stops cancels the calls that were sent before their caller knew.

        Most callers send a call when they get a reply. So replies are held back until the calls
        have ceased, and then until the callers have been told.
        """
        shared, give_up_at = self._shared, monotonic() + _LONGEST_HOLD
        closing = shared.closing = asyncio.Event()
        try:
            shared.last_call_at = monotonic()  # a reply may have left just now
            while monotonic() < min(shared.last_call_at + _LULL, give_up_at):
                await asyncio.sleep(_LULL / 10)
            yield
            await asyncio.sleep(_LULL)
        finally:
            shared.closing = None
            closing.set()

    def drain(self, timeout: float) -> asyncio.Task[None]:
        """Stops listening, and gives accepted requests `timeout` seconds. The first call counts."""
        self._stopping = self._stopping or asyncio.create_task(self._stop(timeout))
        return self._stopping

    async def _stop(self, timeout: float) -> None:
        shared = self._shared
        shared.worker.health.draining = True
        await self._background.close()
        async with self._between_calls():
            stopped = asyncio.gather(*[each.stop(timeout + _LAST_WORDS) for each in self._servers])
        shared.draining.set()
        await asyncio.wait([stopped], timeout=timeout)
        await asyncio.gather(stopped, shared.requests.close())


@contextlib.asynccontextmanager
async def serve_grpc(worker: Worker, settings: LiveSettings) -> AsyncIterator[GrpcServer | None]:
    if not settings.current.grpc_port:
        yield None
        return
    server = GrpcServer(worker, settings)
    await server.start()
    try:
        yield server
    finally:
        await server.drain(settings.current.shutdown.timeout_ms / 1000)


def _handlers(shared: Shared) -> list[Any]:
    """Every method is declared to take a stream, so that its key is checked before it is read."""
    one, many = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    health = Health(shared)
    services = {
        SERVICE: {
            "ModelInfer": one(partial(model_infer, shared)),
            "ModelStreamInfer": many(partial(model_stream_infer, shared)),
            "ServerLive": one(health.server_live),
            "ServerReady": one(health.server_ready),
            **{
                method: one(partial(control.answer, method, shared))
                for method in (*control.ANSWERS, *control.REFUSED)
            },
        },
        "grpc.health.v1.Health": {"Check": one(health.check), "Watch": many(health.watch)},
        **{
            name: {"ServerReflectionInfo": many(partial(reflection.describe, shared))}
            for name in reflection.NAMES
        },
    }
    return [grpc.method_handlers_generic_handler(*service) for service in services.items()]


def _credentials(settings: Settings) -> Any:
    key, certificate = settings.tls.key_file, settings.tls.cert_file
    if not (key and certificate):
        return None
    try:
        return grpc.ssl_server_credentials([(read_pem(key), read_pem(certificate))])
    except OSError as error:
        raise SetupError(f"tls: cannot read {error.filename}: {error.strerror}") from None
