"""Kills a worker that has stopped, so that the master or gunicorn replaces it."""

import contextlib
import os
import signal

from gateway.config.live import LiveSettings
from gateway.runtime.hub import Hub
from gateway.runtime.rendezvous import is_stopped
from gateway.runtime.setup import SETUP
from gateway.telemetry.logs import fields, log

_STUCK_AFTER = 60.0  # its event loop has stood still. gunicorn has a timeout of its own


def watch_workers(hub: Hub, settings: LiveSettings) -> None:
    workers = [each for each in hub.members if each.serves]
    stopped = [each for each in workers if each.silent and is_stopped(each.pid)]
    # Other workers take over its new HTTP connections, but those for gRPC would wait for it.
    in_the_way = settings.current.grpc_port and len(stopped) < len(workers)
    for worker in workers:
        stuck = worker.silence >= _STUCK_AFTER and hub.board.get(SETUP).has_master
        if stuck or (in_the_way and worker in stopped):
            text = "a worker has not answered for %.0f s, and is killed"
            log.warning(text, worker.silence, extra=fields(worker=worker.pid))
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
