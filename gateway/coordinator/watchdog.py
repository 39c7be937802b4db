"""Kills a worker that has stopped, so that the master or gunicorn replaces it."""

import contextlib
import os

import psutil

from gateway.config.live import LiveSettings
from gateway.runtime.hub import Hub
from gateway.runtime.link import HEARTBEAT, SILENT_AFTER
from gateway.runtime.rendezvous import is_stopped
from gateway.runtime.setup import SETUP, WORKERS
from gateway.telemetry.logs import fields, log

_STUCK_AFTER = 60.0  # its event loop has stood still. gunicorn has a timeout of its own


class Watchdog:
    def __init__(self, hub: Hub, settings: LiveSettings) -> None:
        self._hub, self._settings = hub, settings
        # The last coordinator's workers, until they connect, and for how long they have not.
        self._awaited = dict.fromkeys(hub.board.get(WORKERS), 0.0)

    def look(self) -> None:
        hub = self._hub
        joined = {each.pid: each.silence for each in hub.members if each.serves}
        self._awaited = {
            pid: silence + HEARTBEAT
            for pid, silence in self._awaited.items()
            if pid not in joined and self._is_a_worker(pid)
        }
        workers = joined | self._awaited
        stopped = [pid for pid, silence in workers.items() if silence >= SILENT_AFTER]
        stopped = list(filter(is_stopped, stopped))
        # Other workers take over its new HTTP connections, but those for gRPC would wait for it.
        in_the_way = self._settings.current.grpc_port and len(stopped) < len(workers)
        for pid, silence in workers.items():
            stuck = silence >= _STUCK_AFTER and hub.board.get(SETUP).has_master
            if stuck or (in_the_way and pid in stopped):
                text = "a worker has not answered for %.0f s, and is killed"
                log.warning(text, silence, extra=fields(worker=pid))
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()

    def _is_a_worker(self, pid: int) -> bool:
        """Its number may have gone to another process since."""
        with contextlib.suppress(psutil.Error):
            parent, members = psutil.Process(pid).ppid(), self._hub.members
            if self._hub.board.get(SETUP).has_master:
                return bool(parent == os.getppid())
            return not members or any(parent == psutil.Process(m.pid).ppid() for m in members)
        return False
