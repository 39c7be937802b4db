"""The coordinator's process. The master or a worker starts it, with a socket and the table."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys

import uvloop

from gateway.coordinator.parts import Coordinator
from gateway.errors import SetupError
from gateway.runtime.hub import Hub
from gateway.runtime.setup import SETUP, settings_on
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.telemetry.logs import configure_logs, log, stderr_writer

_STOPS_WITHIN = 0.5


async def coordinate(hub: Hub, table: int) -> None:
    await hub.has_board.wait()
    if hub.board.get(SETUP).looks_only:
        log.addHandler(logging.NullHandler())
    else:
        configure_logs(settings_on(hub.board).log)
    coordinator = Coordinator(hub, SharedNumbers(table))
    gc.freeze()
    gc.set_threshold(10_000)
    await coordinator.start()
    await hub.deserted.wait()
    await coordinator.stop()


async def outstay(hub: Hub) -> None:
    """Ends a start or a stop that is stuck."""
    await hub.deserted.wait()
    await asyncio.sleep(_STOPS_WITHIN)


async def run(listener: int, table: int) -> None:
    hub, code = Hub(socket.socket(fileno=listener), table), 0
    work = [asyncio.create_task(coordinate(hub, table)), asyncio.create_task(outstay(hub))]
    try:
        await next(asyncio.as_completed(work))
    except SetupError as error:
        log.error("%s", error)
        code = 1
    except Exception:
        log.exception("the coordinator failed")
        code = 1
    stderr_writer.drain()
    os._exit(code)  # nothing is left to save, and a frozen Triton is to get no cancellation


def main() -> None:
    # Workers need it while they drain, and `pkill` or systemd may signal all processes at once.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    uvloop.run(run(*map(int, sys.argv[1:])))


if __name__ == "__main__":
    main()
