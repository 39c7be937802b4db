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
from gateway.server.acceptor import Acceptor
from gateway.server.connection import Connection
from gateway.server.socket_reader import SocketReader
from gateway.telemetry.logs import configure_logs, log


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
        gc.freeze()  # what start-up made stays, and need not be walked again
        gc.set_threshold(10_000)  # requests in flight alone would pass the usual 700
        asyncio.get_running_loop().add_reader(sys.stdin, self._master_is_gone)

    def _connect(self) -> SocketReader:
        return SocketReader(Connection(self.config, self.server_state, self.lifespan.state))

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            now = monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.enforce(self._settings.current.limits, now)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, does not raise the signal again: a clean shutdown exits with 0."""
        shutdown = self._settings.current.shutdown
        self._shut_down(shutdown.delay_ms / 1000, shutdown.timeout_ms / 1000)

    def _shut_down(self, delay: Any, timeout: Any) -> None:
        """Both are seconds. uvicorn declares whole ones, but fractions work."""
        self.config.timeout_lame_duck, self.config.timeout_graceful_shutdown = delay, timeout
        self.should_exit = True
        if self.started:
            self.lifespan.state["worker"].health.draining = True

    def _master_is_gone(self) -> None:
        asyncio.get_running_loop().remove_reader(sys.stdin)
        self._shut_down(0, 0)
        signal.alarm(3)  # a shutdown that had already begun keeps its long timeout


def main() -> None:
    arguments = json.loads(sys.stdin.readline())
    settings = Settings.model_validate(arguments["settings"])
    configure_logs(settings.log)
    sys.set_int_max_str_digits(640)  # no datatype holds more, and the time to parse is quadratic
    uvicorn_log = logging.getLogger("uvicorn.error")
    uvicorn_log.handlers, uvicorn_log.propagate = log.handlers, False
    uvicorn_log.setLevel(logging.ERROR)
    sockets = [socket.socket(fileno=fd) for fd in arguments["sockets"]]
    Server(LiveSettings(settings), arguments["state_name"]).run(sockets)
    os._exit(0)  # without waiting for a thread that still decodes for a caller who has left


if __name__ == "__main__":
    main()
