"""Follows the config file, and publishes each valid change to the workers.

One process of a gateway does this: the master, or under gunicorn the worker that has the lock. It
runs in a thread, since checking the settings may mean a download.
"""

import contextlib
import hashlib
import math
import os
import threading
from time import monotonic
from typing import Self

from gateway.config.reload import Debounce, differences, refuse_if_keys_go_off, without_restart
from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.config.variables import fitted
from gateway.errors import SetupError
from gateway.runtime.background import until_next_tick
from gateway.runtime.published_settings import APPLY_EVERY, PublishedSettings, Reloads
from gateway.runtime.state_dir import SharedStateDir
from gateway.server.preflight import check_files
from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log

_EVERY = 0.1
_RETRY_EVERY = 1.0


class ConfigFollower:
    def __init__(self, source: SettingsSource, settings: Settings, state_name: str | None) -> None:
        self._asked = False
        self._source = source
        self._in_use = fitted(settings, ())  # as the file gives them, to be compared with it
        self._warned = source.first_warnings
        self._state_name = state_name
        self._debounce = Debounce()
        self._reloads = Reloads(digest=_digest(source.first_content))
        self._retry_at = math.inf
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="config", daemon=True)

    def __enter__(self) -> Self:
        # A pipe, as in `--config <(...)`, can be read only once.
        if self._source.path and not self._source.path.is_fifo():
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def reread(self) -> None:
        """Even if the file has not changed, since one that it names may have."""
        self._asked = True
        if not self._thread.is_alive():
            log.warning("there is no config file to reload; name one with --config")

    def _run(self) -> None:
        with contextlib.closing(SharedStateDir(self._state_name)) as state_dir:
            while not state_dir.try_lock("config-follower"):
                if self._stop.wait(until_next_tick(5 * _EVERY)):
                    return
            published = PublishedSettings(state_dir)
            if (before := published.reloads()).revision:
                self._reloads, self._in_use = before, published.updated(self._in_use)
                self._retry_at = 0.0 if before.problem else math.inf
            elif not self._state_name:  # for a worker that gunicorn starts while the file is bad
                published.write(self._reloads, self._in_use)
            while not self._stop.wait(until_next_tick(_EVERY)):
                self._poll(published)

    def _poll(self, published: PublishedSettings) -> None:
        content, problem, written_at = b"", "", 0
        try:
            content = self._source.read()
            with contextlib.suppress(OSError):
                written_at = os.stat(self._source.path or "").st_mtime_ns
        except SetupError as error:
            problem = str(error)
        if not self._debounce.has_settled((content, problem, written_at), began := monotonic()):
            return
        reloads, digest = self._reloads, problem or _digest(content)
        is_new = self._asked or digest != reloads.digest
        if not is_new and began < self._retry_at:
            return
        self._asked, self._retry_at, reloads.digest = False, math.inf, digest
        problem = problem or self._try(content)
        if problem and (is_new or problem != reloads.problem):
            reloads.error += 1
            log.error("not reloading %s, so the settings stay: %s", self._source.path, problem)
            events.add("reload", "the config file was refused", problem, warning=True)
        if not problem:
            published.write(reloads, self._in_use)
            self._stop.wait(1.5 * APPLY_EVERY)  # whoever sees the count may then rely on the change
            reloads.ok += 1
        reloads.problem = problem
        published.write(reloads)

    def _try(self, content: bytes) -> str:
        """Takes the settings into use, or returns why not."""
        try:
            self._take(*self._source.reload(content))
        except SetupError as error:
            return str(error)
        except Exception as error:  # the next change must still be followed
            return f"it could not be read ({type(error).__name__})"
        return ""

    def _take(self, settings: Settings, warnings: list[str]) -> None:
        refuse_if_keys_go_off(self._in_use, settings)
        settings, postponed = without_restart(self._in_use, settings)
        began = monotonic()
        try:
            check_files(settings, self._in_use)
        except SetupError:
            # A file that it names may come later: Kubernetes updates each volume by itself.
            self._retry_at = monotonic() + max(_RETRY_EVERY, 10 * (monotonic() - began))
            raise
        changed = ",".join(differences(self._in_use, settings))
        log.info("reloaded %s", self._source.path, extra=fields(changed=changed))
        events.add("reload", "the config file was reloaded", changed and f"it changes {changed}")
        if postponed:
            log.warning("a change of %s needs a restart", " and ".join(postponed))
            events.add("reload", "a change needs a restart", ", ".join(postponed), warning=True)
        for warning in warnings:
            if warning not in self._warned:
                log.warning("%s", warning)
        self._in_use, self._warned = settings, warnings


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
