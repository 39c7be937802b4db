"""The master process of `serve` and `demo`. It supervises the workers and any local Triton."""

import contextlib
import ipaddress
import resource
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.health.snapshot import HealthSnapshot
from gateway.health.snapshot_file import SnapshotFile
from gateway.runtime.published_settings import PublishedSettings
from gateway.runtime.state_dir import SharedStateDir, private_name
from gateway.server.config_follower import ConfigFollower
from gateway.server.hangup import Hangup
from gateway.server.preflight import check_files
from gateway.server.worker_process import WorkerProcess, listen
from gateway.supervisor.supervisor import Supervisor
from gateway.telemetry.events import events
from gateway.telemetry.log_drops import LogDrops
from gateway.telemetry.logs import fields, log, set_log_level
from gateway.triton.shm import files

_TICK = 0.05
_WORKER_CLEAN_UP = 5.0
_TRITON_GRACE = 5.0


class Master:
    def __init__(self, settings: Settings, source: SettingsSource) -> None:
        """Binds the port now, so that a conflict is reported before any download or model load."""
        check_files(settings)
        if settings.metrics.port:
            listen(settings.host, settings.metrics.port, 0, "metrics.port")
        if settings.grpc_port:
            listen(settings.host, settings.grpc_port, 0, "--grpc-port")
        self._settings, self._source = LiveSettings(settings), source
        self._listeners = listen(settings.host, settings.port, settings.workers)
        self._state_dir = SharedStateDir(private_name())
        self._signals = 0
        address = ipaddress.ip_address(self._listeners[0].getsockname()[0])
        if not address.is_loopback and not settings.needs_keys:
            log.warning(
                "listening on %s with no keys: anyone who can reach it can use the models; "
                "set auth.api_keys_file",
                settings.host,
            )
        host = f"[{address}]" if address.version == 6 else str(address)
        if address.is_unspecified or host == "127.0.0.1":
            host = "localhost"
        self.url = f"{'https://' if settings.tls.cert_file else ''}{host}:{settings.port}"
        self.grpc_address = f"{host}:{settings.grpc_port}" if settings.grpc_port else ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for listener in self._listeners:
            listener.close()
        self._state_dir.close()

    def adjust(self, change: Callable[[Settings], Settings]) -> None:
        """Changes the settings before the workers start, and again after each reload."""
        self._source.adjustments.append(change)
        self._settings.current = change(self._settings.current)

    def run(
        self,
        repository: str | None,
        for_triton: Sequence[str],
        on_ready: Callable[[], object] | None = None,
    ) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
                signal.signal(number, self._count_signal)
        _allow_many_connections()
        settings, supervisor = self._settings, None
        with contextlib.ExitStack() as stack:
            stack.enter_context(events.kept_in(self._state_dir))
            if repository is not None:
                supervisor = Supervisor(repository, for_triton, settings)
                # Triton stops after the workers have drained. Stopping it between the steps of an
                # ensemble would fail that request.
                stack.callback(lambda: supervisor.stop(0 if self._signals > 1 else _TRITON_GRACE))
                own_triton = {"triton": [supervisor.address]}
                self.adjust(lambda new: new.model_copy(update=own_triton))
            follower = ConfigFollower(self._source, settings.current, self._state_dir.folder.name)
            hangup = Hangup(stack.enter_context(follower).reread)
            listeners = self._listeners
            workers = [
                WorkerProcess(own, listeners, settings, self._state_dir) for own in listeners
            ]
            stack.callback(self._stop_workers, workers)
            log.info("listening on %s", self.url, extra=fields(workers=len(workers)))
            if self.grpc_address:
                log.info("serving gRPC on %s", self.grpc_address)
            log_drops, published = LogDrops(self._state_dir), PublishedSettings(self._state_dir)
            revision, reports, health = None, {}, SnapshotFile(self._state_dir)
            while not self._signals:
                log_drops.publish()
                if (latest := self._state_dir.revision()) != revision:
                    revision, reports = latest, self._state_dir.worker_reports()
                    settings.current = published.updated(settings.current)
                    set_log_level(settings.current.log)
                for worker in workers:
                    worker.supervise(reports.get(worker.process.pid, {}).get("alive_at"))
                if supervisor:
                    supervisor.supervise(*_restart_advice(health.read(), reports))
                    supervisor.state().write(self._state_dir)
                if on_ready and not health.read().not_ready:
                    on_ready()
                    on_ready = None
                time.sleep(_TICK)
                self._signals += hangup.terminal_has_closed()
            log.info("shutting down")

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _stop_workers(self, workers: list[WorkerProcess]) -> None:
        """Waits for the workers to drain, then kills them. A second signal ends the wait."""
        shutdown = self._settings.current.shutdown
        drain_timeout = (shutdown.delay_ms + shutdown.timeout_ms) / 1000 + _WORKER_CLEAN_UP
        give_up_at = time.monotonic() + (drain_timeout if self._signals else 0)
        for worker in workers:
            worker.ask_to_stop()
        while self._signals < 2 and time.monotonic() < give_up_at:
            if all(worker.process.poll() is not None for worker in workers):
                break
            time.sleep(_TICK / 2)
        for worker in workers:
            worker.kill()
        files.remove_orphans()


def _restart_advice(snapshot: HealthSnapshot, reports: dict[int, Any]) -> tuple[str, bool]:
    """Returns why Triton needs a restart, and whether working models have requests in flight."""
    replicas = snapshot.replicas.values()
    working = {n for r in replicas if r.up for n, m in r.models.items() if m.broken_since is None}
    busy = {
        name for report in reports.values() for _, name, e in report["observations"] if e["inside"]
    }
    return snapshot.needs_restart(), bool(working & busy)


def _allow_many_connections() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
