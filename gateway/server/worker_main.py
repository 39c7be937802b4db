"""One worker process of `serve`. The master starts it, and hands it the sockets and settings."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys
from time import monotonic
from types import FrameType
from typing import Any

import uvicorn

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.frontends.application import build_asgi_app
from gateway.frontends.grpc.server import GrpcServer
from gateway.runtime.background import until_next_tick
from gateway.server.acceptor import Acceptor
from gateway.server.connection import Connection
from gateway.server.socket_reader import SocketReader
from gateway.telemetry.logs import configure_logs, log


class _GrpcListener:
    """uvicorn closes it with the HTTP listener, so that both protocols drain at the same time."""

    def __init__(self, server: GrpcServer, config: uvicorn.Config) -> None:
        self._server, self._config = server, config

    def close(self) -> None:
        self._server.drain(self._config.timeout_graceful_shutdown or 0)

    async def wait_closed(self) -> None:
        """The application's lifespan waits for it."""


class Server(uvicorn.Server):
    def __init__(self, settings: LiveSettings, state_name: str) -> None:
        config = uvicorn.Config(
            build_asgi_app(settings, state_name),
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=settings.current.tls.cert_file,
            ssl_keyfile=settings.current.tls.key_file,
        )
        super().__init__(config)
        self._settings = settings

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """The first socket is this worker's own."""
        await super().startup([])
        assert sockets
        own, *others = sockets
        self.servers.append(Acceptor(own, others, self._connect, self.config.ssl))  # type: ignore[arg-type]
        if grpc_server := self.lifespan.state["grpc_server"]:
            self.servers.append(_GrpcListener(grpc_server, self.config))  # type: ignore[arg-type]
        gc.freeze()  # objects made at start-up live for ever, so the collector can skip them
        gc.set_threshold(10_000)  # the requests in flight alone would exceed the default of 700
        asyncio.get_running_loop().add_reader(sys.stdin, self._on_master_exit)

    def _connect(self) -> SocketReader:
        return SocketReader(Connection(self.config, self.server_state, self.lifespan.state))

    async def main_loop(self) -> None:
        counter = 0
        while not await self.on_tick(counter):
            counter += 1
            await asyncio.sleep(until_next_tick(0.1))  # uvicorn's own period

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            now = monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.enforce_timeouts(self._settings.current.limits, now)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again. This does not, so a clean shutdown exits with 0."""
        shutdown = self._settings.current.shutdown
        self._shut_down(shutdown.delay_ms / 1000, shutdown.timeout_ms / 1000)

    def _shut_down(self, delay: Any, timeout: Any) -> None:
        """Both arguments are in seconds. uvicorn types them as integers, but fractions work."""
        self.config.timeout_lame_duck, self.config.timeout_graceful_shutdown = delay, timeout
        self.should_exit = True
        if self.started:
            self.lifespan.state["worker"].health.draining = True

    def _on_master_exit(self) -> None:
        asyncio.get_running_loop().remove_reader(sys.stdin)
        self._shut_down(0, 0)
        # Forces the exit, since a shutdown already under way keeps its long timeout.
        signal.alarm(3)


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the master reloads, and `pkill` may hit us too
    arguments = json.loads(sys.stdin.readline())
    settings = Settings.model_validate(arguments["settings"])
    # Standard error is a file, or a pipe that the master reads. Only the master sees a terminal.
    configure_logs(settings.log.model_copy(update={"format": arguments["log_format"]}), sys.stderr)
    # Parsing an integer takes quadratic time, and no datatype holds more digits than this.
    sys.set_int_max_str_digits(640)
    uvicorn_log = logging.getLogger("uvicorn.error")
    uvicorn_log.handlers, uvicorn_log.propagate = log.handlers, False
    uvicorn_log.setLevel(logging.ERROR)
    sockets = [socket.socket(fileno=fd) for fd in arguments["sockets"]]
    Server(LiveSettings(settings), arguments["state_name"]).run(sockets)
    os._exit(0)  # do not wait for a thread that is still decoding an abandoned request


if __name__ == "__main__":
    main()
