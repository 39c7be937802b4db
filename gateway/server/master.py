"""The master process of `serve` and `demo`. It keeps all the gateway's processes running."""

import asyncio
import contextlib
import ipaddress
import resource
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.errors import SetupError, Unavailable
from gateway.health.published import VERDICT, Verdict
from gateway.loading.published import LEDGER, may_be_absent
from gateway.loading.words import unloaded_models
from gateway.runtime import scratch
from gateway.runtime.background import BackgroundTasks, until_next_tick, wait_at_most
from gateway.runtime.board import Board, Changed
from gateway.runtime.link import Link
from gateway.runtime.rendezvous import private_name
from gateway.runtime.setup import (
    REREAD,
    SET_SUPERVISOR,
    SETTINGS,
    SUPERVISOR,
    WORKERS,
    Setup,
    first_board,
    settings_on,
)
from gateway.runtime.supervised import Supervised
from gateway.server.hangup import Hangup
from gateway.server.preflight import check_files
from gateway.server.worker_process import WorkerProcess, listen
from gateway.supervisor.supervisor import Supervisor
from gateway.telemetry.logs import fields, log, set_log_level
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.reports import Reporter
from gateway.triton.shm import files

_TICK, _SLOW_TICK = 0.1, 0.5
_RESTORE_EVERY = 1.0
_COORDINATOR_EXITS_WITHIN = 2.0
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
        self._background = BackgroundTasks()
        self._signals = 0
        address = ipaddress.ip_address(self._listeners[0].getsockname()[0])
        if not address.is_loopback and not settings.needs_keys:
            log.warning(
                "listening on %s with no keys: anyone who can reach it can use the models; "
                "set auth.api_keys_file or auth.oidc",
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

    def adjust(self, change: Callable[[Settings], Settings]) -> None:
        """Changes the settings before the workers start, and again after each reload.

        The coordinator gets `change` as a pickle.
        """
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
        with contextlib.ExitStack() as stack:
            supervisor = None
            if repository is not None:
                unloaded = asyncio.run(unloaded_models(self._settings.current.store))
                supervisor = Supervisor(repository, for_triton, self._settings, unloaded)
                # Triton stops after the workers have drained. Stopping it between the steps of an
                # ensemble would fail that request.
                stack.callback(lambda: supervisor.stop(0 if self._signals > 1 else _TRITON_GRACE))
                self.adjust(partial(_with_triton, supervisor.address))
            asyncio.run(self._run(supervisor, on_ready))

    async def _run(
        self, supervisor: Supervisor | None, on_ready: Callable[[], object] | None
    ) -> None:
        settings, listeners, name = self._settings, self._listeners, private_name()
        setup = Setup(self._source if self._source.can_change() else None, has_master=True)
        link = Link(name, board := first_board(setup, settings.current))
        if supervisor:
            board.set(SUPERVISOR, supervisor.state())
            board.watch("unloaded models", partial(_follow_unloads, board, supervisor), LEDGER)
        hangup, supervised = Hangup(partial(self._reread, link)), Supervised("master")
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(
                lambda: link.end_child(0 if self._signals > 1 else _COORDINATOR_EXITS_WITHIN)
            )
            stack.push_async_callback(link.close)
            stack.push_async_callback(self._background.close)
            joined = self._background.start(link.join())
            workers = [WorkerProcess(own, listeners, settings, name) for own in listeners]
            stack.push_async_callback(self._stop_workers, workers)
            log.info("listening on %s", self.url, extra=fields(workers=len(workers)))
            if self.grpc_address:
                log.info("serving gRPC on %s", self.grpc_address)
            board.watch("settings", lambda _: self._follow(settings_on(board)), SETTINGS)
            reporter = Reporter(link, Metrics())
            self._wake_at_signals(wake := asyncio.Event())
            board.watch("master", lambda _: wake.set(), VERDICT)
            self._background.repeat("temporary files", _RESTORE_EVERY, scratch.restore_all)
            while not self._signals:
                if joined.done():
                    joined.result()
                if fatal := self._supervise(supervised, link, workers, supervisor):
                    raise fatal
                if on_ready and not board.get(VERDICT).not_ready:
                    on_ready()
                    on_ready = None
                reporter.report()
                serving, verdict = board.get(WORKERS), board.get(VERDICT)
                calm = verdict == Verdict("") and all(w.process.pid in serving for w in workers)
                calm = calm and (not supervisor or supervisor.listening)
                await wait_at_most(wake, until_next_tick(_SLOW_TICK if calm else _TICK))
                self._signals += hangup.terminal_has_closed()
            log.info("shutting down")

    def _supervise(
        self,
        supervised: Supervised,
        link: Link,
        workers: list[WorkerProcess],
        supervisor: Supervisor | None,
    ) -> SetupError | None:
        """Returns what must end the gateway."""
        with supervised:
            try:
                for worker in workers:
                    worker.supervise(link.board.get(WORKERS), _TICK)
                if supervisor:
                    verdict = link.board.get(VERDICT)
                    # A silent coordinator's verdict may be about a Triton that has gone since.
                    supervisor.supervise(
                        verdict.needs_restart * link.connected, verdict.others_busy
                    )
                    if link.connected and supervisor.state() != link.board.get(SUPERVISOR):
                        link.tell(SET_SUPERVISOR, supervisor.state())
            except SetupError as error:
                return error
        return None

    def _wake_at_signals(self, wake: asyncio.Event) -> None:
        """Python writes each signal that has a handler to this socket."""
        reader, writer = self._signal_sockets = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

        def signalled() -> None:
            reader.recv(4096)
            wake.set()

        asyncio.get_running_loop().add_reader(reader, signalled)

    def _follow(self, settings: Settings) -> None:
        self._settings.current = settings
        set_log_level(settings.log)

    def _reread(self, link: Link) -> None:
        async def reread() -> None:
            try:
                await link.ask(REREAD)
            except Unavailable as error:
                log.error("cannot reload: %s", error.message)

        self._background.start(reread())

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    async def _stop_workers(self, workers: list[WorkerProcess]) -> None:
        """Waits for the workers to drain, then kills them. A second signal ends the wait."""
        shutdown = self._settings.current.shutdown
        drain_timeout = (shutdown.delay_ms + shutdown.timeout_ms) / 1000 + _WORKER_CLEAN_UP
        give_up_at = time.monotonic() + (drain_timeout if self._signals else 0)
        for worker in workers:
            worker.ask_to_stop()
        while self._signals < 2 and time.monotonic() < give_up_at:
            if all(worker.process.poll() is not None for worker in workers):
                break
            await asyncio.sleep(_TICK / 4)
        for worker in workers:
            worker.kill()
        files.remove_orphans()


def _follow_unloads(board: Board, supervisor: Supervisor, _: Changed) -> None:
    supervisor.unloaded = may_be_absent(board, on_demand=False)


def _with_triton(address: str, settings: Settings) -> Settings:
    return settings.model_copy(update={"triton": [address]})


def _allow_many_connections() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
