"""One worker process of `serve`. The master starts it, and hands it the sockets and settings."""

import asyncio
import gc
import json
import os
import signal
import socket
import ssl
import sys
from time import monotonic

import uvloop

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.frontends.application import build_router
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.link import Link
from gateway.server.acceptor import Acceptor
from gateway.server.connection import Connection, Site
from gateway.telemetry.logs import configure_logs, log

_TIMEOUTS_EVERY = 0.5
_LAST_WORDS = 1.0  # seconds in which a request that shutdown has ended may send its error


class Server:
    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        self._stop = asyncio.Event()
        self._orphaned = False

    async def run(self, name: str, own: socket.socket, *others: socket.socket) -> None:
        loop, background = asyncio.get_running_loop(), BackgroundTasks()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop.set)
        loop.add_reader(sys.stdin, self._on_master_exit)
        tls = _tls_context(self._settings.current)
        router, lifespan = build_router(self._settings, Link(name))
        async with lifespan as state:
            self._site = site = Site(router.serve, state, self._settings)
            acceptor = Acceptor(own, others, lambda: Connection(site), tls)
            background.repeat("connection timeouts", _TIMEOUTS_EVERY, self._enforce_timeouts)
            gc.freeze()  # objects made at start-up live for ever, so the collector can skip them
            gc.set_threshold(10_000)  # the requests in flight alone would exceed the default of 700
            await self._stop.wait()

            shutdown = self._settings.current.shutdown
            delay, timeout = (0, 0) if self._orphaned else (shutdown.delay_ms, shutdown.timeout_ms)
            state["worker"].health.draining = site.draining = True
            for connection in site.connections:
                connection.draining = True
            await asyncio.sleep(delay / 1000)
            acceptor.close()
            for listener in (own, *others):
                listener.close()
            if grpc_server := state["grpc_server"]:
                grpc_server.drain(timeout / 1000)  # beside HTTP; the lifespan waits for it
            await self._drain(timeout / 1000)
            await acceptor.wait_closed()
            await background.close()

    def _enforce_timeouts(self) -> None:
        now = monotonic()
        for connection in list(self._site.connections):
            connection.enforce_timeouts(now)

    async def _drain(self, timeout: float) -> None:
        site, give_up_at = self._site, monotonic() + timeout
        for connection in list(site.connections):
            connection.shut_down()
        await asyncio.sleep(0.1)  # for those that were accepted last
        while (site.connections or site.requests) and monotonic() < give_up_at:
            await asyncio.sleep(0.05)
        if site.requests:
            log.error("ending %d requests (shutdown.timeout_ms)", len(site.requests))
            for request in site.requests:
                request.cancel()
            await asyncio.wait(site.requests, timeout=_LAST_WORDS)

    def _on_master_exit(self) -> None:
        asyncio.get_running_loop().remove_reader(sys.stdin)
        self._orphaned = True
        self._stop.set()
        # Forces the exit, since a shutdown already under way keeps its long timeout.
        signal.alarm(3)


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls.cert_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls.cert_file, settings.tls.key_file)
    return context


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the master reloads, and `pkill` may hit us too
    arguments = json.loads(sys.stdin.readline())
    settings = Settings.model_validate(arguments["settings"])
    # Standard error is a file, or a pipe that the master reads. Only the master sees a terminal.
    configure_logs(settings.log.model_copy(update={"format": arguments["log_format"]}), sys.stderr)
    # Parsing an integer takes quadratic time, and no datatype holds more digits than this.
    sys.set_int_max_str_digits(640)
    sockets = [socket.socket(fileno=fd) for fd in arguments["sockets"]]
    try:
        uvloop.run(Server(LiveSettings(settings)).run(arguments["coordinator"], *sockets))
    except Exception:
        log.exception("the worker failed")
        sys.exit(1)
    os._exit(0)  # do not wait for a thread that is still decoding an abandoned request


if __name__ == "__main__":
    main()
