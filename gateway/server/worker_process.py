"""The master's listening sockets, and the worker process behind each."""

import contextlib
import errno
import json
import math
import os
import socket
import subprocess
import sys
from collections.abc import Container, Sequence
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.errors import SetupError
from gateway.runtime.addresses import listen_address
from gateway.runtime.exits import describe_exit
from gateway.server.log_relay import LogRelay
from gateway.telemetry.events import events
from gateway.telemetry.logs import chosen_format, fields, log, stderr_has_reader

_START_TIMEOUT = 300.0  # long, because many workers on few cores start slowly
_RESTART_GAP = 1.0
# By default, glibc returns each large buffer to the kernel, so the next one page-faults again.
_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # buffers above the thresholds fault in 2 MB pages
}
# gRPC's core writes a line of its own for each malformed call, past our log's format and limits.
_QUIET_GRPC = {"GRPC_VERBOSITY": "NONE"}


def listen(host: str, port: int, count: int, setting: str = "--port") -> list[socket.socket]:
    """One socket for each worker, which spreads connections more evenly than a shared one."""
    try:
        family, address = listen_address(host, port)
        # Try without SO_REUSEPORT first. With it, we would silently share another gateway's port.
        socket.create_server(address, family=family).close()
        return [
            socket.create_server(address, family=family, backlog=4096, reuse_port=True)
            for _ in range(count)
        ]
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} is already in use; choose another with {setting}"
            ) from None
        raise SetupError(f"cannot listen on {host}:{port}: {error}") from None


class WorkerProcess:
    """One worker, which is restarted if it exits. The coordinator kills one that hangs.

    The master keeps the worker's socket open across restarts. Every worker inherits every socket.
    """

    def __init__(
        self,
        listener: socket.socket,
        all_listeners: Sequence[socket.socket],
        settings: LiveSettings,
        coordinator: str,
    ) -> None:
        self._listener = listener
        others = [other.fileno() for other in all_listeners if other is not listener]
        self._sockets = [listener.fileno(), *others]
        self._settings = settings
        self._coordinator = coordinator
        self._has_served = False  # it, or one that it has replaced
        self._start()

    def _start(self) -> None:
        self._started_at, self._start_by = monotonic(), _START_TIMEOUT
        self._relay = LogRelay() if stderr_has_reader() else None
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gateway.server.worker_main"],
                stdin=subprocess.PIPE,  # stays open: EOF tells the worker that the master has died
                stderr=self._relay.worker_end if self._relay else None,
                pass_fds=self._sockets,
                env={**_ALLOCATOR, **_QUIET_GRPC, **os.environ},
                start_new_session=True,
                bufsize=0,
            )
        finally:
            if self._relay:
                os.close(self._relay.worker_end)
        arguments = {
            "settings": self._settings.current.model_dump(
                by_alias=True,
            ),
            "log_format": chosen_format(self._settings.current.log),
            "coordinator": self._coordinator,
            "sockets": self._sockets,
        }
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(arguments, default=str).encode() + b"\n")

    def supervise(self, serving: Container[int], tick: float) -> None:
        """Time is counted in ticks, since the whole machine may be suspended."""
        if self.process.pid in serving:
            self._has_served, self._start_by = True, math.inf
        if (code := self.process.poll()) is None:
            self._start_by -= tick
            if self._start_by < 0:
                self.process.kill()
        elif code >= 0 and not self._has_served:
            self._reap()
            raise SetupError(f"a worker {describe_exit(code)} as it started; see the log above")
        elif monotonic() - self._started_at > _RESTART_GAP:
            self._reap()
            details = fields(worker=self.process.pid)
            self._start()
            log.warning("a worker %s; starting another", describe_exit(code), extra=details)
            events.add("restart", f"a worker {describe_exit(code)}, and is restarted", warning=True)

    def ask_to_stop(self) -> None:
        self._listener.close()
        self.process.terminate()

    def kill(self) -> None:
        self.process.kill()
        self._reap()

    def _reap(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()
        self.process.wait()
        if self._relay:
            self._relay.finish()
