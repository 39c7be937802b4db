"""Starts the gateway's own Triton, and starts it again when it dies or hangs."""

import os
import re
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.runtime.exits import describe_exit
from gateway.runtime.setup import SupervisorState
from gateway.supervisor.local_triton import LocalTriton
from gateway.supervisor.triton_log import TritonLog
from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log
from gateway.triton.ensemble_files import read_steps

_DRAIN_TIMEOUT = 10.0  # how long a restart waits for the requests of models that still work
_MAX_BACKOFF = 30.0
_STABLE_AFTER = 60.0
_PROGRESS_EVERY = 5.0
_LOAD_ALL = "--load-model=*"


class Supervisor:
    def __init__(
        self,
        repository: str,
        arguments: Sequence[str],
        settings: LiveSettings,
        unloaded: frozenset[str] = frozenset(),
    ) -> None:
        self.unloaded = unloaded  # by an admin, perhaps because they are broken or too large
        ports = dict(zip(("grpc", "http", "metrics"), _free_ports(3), strict=True))
        for kind, port in re.findall(r"--(grpc|http|metrics)-port[= ](\d+)", " ".join(arguments)):
            ports[kind] = int(port)
        self.address = f"127.0.0.1:{ports['grpc']}"
        self._draining_since: float | None = None
        self.listening = False
        self._model_control = False
        self._started_empty = False
        self._start_failed = False
        self._settings = settings
        self._ports = ports
        self._repository = repository
        self._given = arguments
        self._arguments = [
            *(f"--{kind}-port={port}" for kind, port in ports.items()),
            *(f"--{kind}-address=127.0.0.1" for kind in ports),
            *arguments,
        ]
        self._has_run = False
        self._backoff = 0.5
        self._start_at = 0.0
        self._triton: LocalTriton | None = None
        self._start()

    def _start(self) -> None:
        self._checked = self._settings.current
        flags = control_flags(self._checked, self._given)
        self._started_empty = self._start_failed and _LOAD_ALL in flags
        if self._started_empty:  # or one model that cannot load would keep all others away
            flags.remove(_LOAD_ALL)
            log.warning("Triton could not start with all its models, so each is loaded by itself")
        elif _LOAD_ALL in flags and self.unloaded:
            flags.remove(_LOAD_ALL)
            others = re.findall(r"--model-(?:repository|store)[= ](\S+)", " ".join(self._arguments))
            names = models_without([self._repository, *others], self.unloaded)
            flags += [f"--load-model={name}" for name in names]
        arguments = [*self._arguments, *flags]
        self._model_control = _control_mode(arguments) == "explicit"
        if _names_models(arguments) and not self._model_control:  # Triton would print its usage
            raise SetupError("Triton's --load-model needs --model-control-mode=explicit; add that")
        self._triton = LocalTriton(self._repository, arguments, capture=True)
        self._started_at = self._reported_at = monotonic()
        assert self._triton.process.stdout
        self._log = TritonLog(self._triton.process.stdout)
        ports = {f"{kind}_port": port for kind, port in self._ports.items()}
        log.info("starting Triton", extra=fields(triton_pid=self._triton.process.pid, **ports))

    def state(self) -> SupervisorState:
        restarting = self._draining_since is not None
        return SupervisorState(
            self._repository, restarting, self._model_control, self._started_empty
        )

    def supervise(self, needs_restart: str, others_busy: bool) -> None:
        now = monotonic()
        self._check_settings()
        if self._triton is None:
            if now >= self._start_at:
                self._start_again()
        elif (code := self._triton.process.poll()) is not None:
            self._failed(describe_exit(code))
        elif self._log.stuck and not self.listening:
            self._failed("cannot finish its start")
        elif not self.listening:
            self._await_start(now)
        elif not needs_restart or now - self._started_at < 2:
            # Just after a start, `needs_restart` may still describe the previous Triton.
            self._draining_since = None
        else:
            self._draining_since = self._draining_since or now
            waited = now - self._draining_since
            if waited > _DRAIN_TIMEOUT or (waited > 0.3 and not others_busy):
                log.error("restarting Triton: %s", needs_restart)
                self._restarts("Triton is restarted to cure a model", needs_restart)
                self._discard()

    def _check_settings(self) -> None:
        before, self._checked = self._checked, self._settings.current
        if before is self._checked or self._model_control:
            return
        if self._checked.needs_model_control and not before.needs_model_control:
            log.warning(
                "the new settings need Triton's model control, which is off; restart the gateway"
            )

    def _failed(self, how: str) -> None:
        """Schedules a restart. If Triton has never come up, the gateway exits instead."""
        self._start_failed = not self.listening
        self._discard()
        report = f"Triton {how}{self._log.report()}"
        if not self._has_run:
            raise SetupError(report)
        log.error("%s", report)
        self._restarts(f"Triton {how}, and is restarted")

    def _restarts(self, text: str, detail: str = "") -> None:
        events.add("restart", text, detail, warning=True, replica=self.address)

    def _start_again(self) -> None:
        try:
            self._start()
        except (SetupError, OSError) as error:
            log.error("cannot start Triton: %s", error)
            self._restarts("Triton could not be started", str(error))
            self._back_off()

    def _await_start(self, now: float) -> None:
        with socket.socket() as sock:
            self.listening = sock.connect_ex(("127.0.0.1", self._ports["grpc"])) == 0
        self._has_run |= self.listening
        self._log.serving = self.listening
        self._start_failed &= not self.listening
        if not self.listening and now - self._reported_at > _PROGRESS_EVERY:
            self._reported_at = now
            loading = ", ".join(sorted(self._log.loading.copy())) or "its models"
            log.info("Triton is still loading %s, after %.0f s", loading, now - self._started_at)

    def _discard(self) -> None:
        self.stop(grace=0)
        if monotonic() - self._started_at > _STABLE_AFTER:
            self._backoff = 0.5
        self._back_off()

    def _back_off(self) -> None:
        self._start_at = monotonic() + self._backoff
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF)

    def stop(self, grace: float) -> None:
        if self._triton:
            self._triton.stop(grace if self.listening else 0)
            self._log.finish()
        self._triton, self.listening, self._draining_since = None, False, None


def control_flags(settings: Settings, given: Sequence[str]) -> list[str]:
    """Turns model control on, so that one sick model can be reloaded without the others.

    Whoever may load a model can run code, and even a web page can call Triton's HTTP port. So that
    port refuses it. If the owner has opened a port to others, it is on only where settings need it.
    """
    words = " ".join(given)
    hosts = re.findall(r"--(?:grpc|http)-address[= ](\S+)", words)
    published = not all(re.fullmatch(r"127\.[\d.]+|localhost|\[?::1\]?", host) for host in hosts)
    uses_http = "--http-port" in words  # restricting loads would restrict the index too
    flags = []
    if not _control_mode(given) and (settings.needs_model_control or not (published or uses_http)):
        chosen = settings.loading.on_demand or _names_models(given)
        flags = ["--model-control-mode=explicit", *([] if chosen else [_LOAD_ALL])]
    is_owners = uses_http or re.search(r"--http-restricted-api[= ][^:]*model-repository", words)
    if _control_mode([*given, *flags]) == "explicit" and not is_owners:
        flags.append(f"--http-restricted-api=model-repository:gateway={secrets.token_hex()}")
    return flags


def models_without(repositories: list[str], unloaded: frozenset[str]) -> list[str]:
    """An ensemble would bring its steps back. A remote repository cannot be listed."""
    if not all(map(os.path.isdir, repositories)):
        return ["*"]
    folders = [each for repository in repositories for each in Path(repository).glob("[!.]*/")]
    return sorted(
        each.name
        for each in folders
        if unloaded.isdisjoint([each.name, *read_steps(str(each.parent), each.name)])
    )


def _names_models(arguments: Sequence[str]) -> bool:
    return any(word.startswith("--load-model") for word in arguments)


def _control_mode(arguments: Sequence[str]) -> str:
    modes: list[str] = re.findall(r"--model-control-mode[= ](\w+)", " ".join(arguments))
    return modes[-1].lower() if modes else ""


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [int(sock.getsockname()[1]) for sock in sockets]
