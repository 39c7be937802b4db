"""Follows the config file, and puts each valid change on the board."""

import asyncio
import hashlib
import math
from collections.abc import Callable
from time import monotonic

from gateway.config.followed_file import Content, FollowedFile, read_content
from gateway.config.reload import changes, differences, refuse_if_keys_go_off, without_restart
from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.config.variables import fitted
from gateway.errors import SetupError
from gateway.runtime.hub import Hub
from gateway.runtime.setup import RELOADS, SETTINGS, Revision, settings_on
from gateway.server.preflight import check_files
from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log

_RETRY_EVERY = 1.0


class ConfigFollower:
    def __init__(self, source: SettingsSource, hub: Hub, on_change: Callable[[], None]) -> None:
        assert source.path
        self.asked = False  # to read it even if it is unchanged, since a file that it names may be
        self._source, self._hub, self._on_change = source, hub, on_change
        self._file = FollowedFile(source.path)
        self._warned = source.first_warnings
        self._retry_at = 0.0 if hub.board.get(RELOADS).problem else math.inf

    async def look(self, at_once: bool = False) -> None:
        if not (content := read_content(self._file.path) if at_once else self._file.look()):
            return
        board, began = self._hub.board, monotonic()
        reloads, digest = board.get(RELOADS), _digest(content)
        in_use = reloads.digest or _digest(Content(self._source.first_content))
        is_new = self.asked or digest != in_use
        if not is_new and began < self._retry_at:
            return
        self.asked, self._retry_at = False, math.inf
        if problem := await self._try(content):
            # The cause may pass: Kubernetes updates each volume by itself, and descriptors run out.
            self._retry_at = monotonic() + max(_RETRY_EVERY, 10 * (monotonic() - began))
            if is_new or problem != reloads.problem:
                reloads = reloads._replace(error=reloads.error + 1)
                log.error("not reloading %s, so the settings stay: %s", self._source.path, problem)
                events.add("reload", "the config file was refused", problem, warning=True)
        else:
            await self._hub.sync()  # whoever sees the count may then rely on the change
            reloads = reloads._replace(ok=reloads.ok + 1)
        board.set(RELOADS, reloads._replace(problem=problem, digest=digest))

    async def _try(self, content: Content) -> str:
        """Takes the settings into use, or returns why not."""
        if content.error:
            return f"cannot read the config file {self._source.path}: {content.error}"
        in_use = fitted(settings_on(self._hub.board), ())  # as the file gives them
        try:
            # In a thread, since to check the settings may mean a download.
            self._take(in_use, *await asyncio.to_thread(self._check, in_use, content.data))
        except SetupError as error:
            return str(error)
        except Exception as error:  # the next change must still be followed
            return f"it could not be read ({type(error).__name__})"
        return ""

    def _check(self, in_use: Settings, data: bytes) -> tuple[Settings, list[str], list[str]]:
        settings, warnings = self._source.reload(data)
        refuse_if_keys_go_off(in_use, settings)
        settings, postponed = without_restart(in_use, settings)
        check_files(settings, in_use)
        return settings, postponed, warnings

    def _take(
        self, in_use: Settings, settings: Settings, postponed: list[str], warnings: list[str]
    ) -> None:
        changed, board = ",".join(differences(in_use, settings)), self._hub.board
        log.info("reloaded %s", self._source.path, extra=fields(changed=changed))
        what = ", ".join(changes(in_use, settings)) or "changes no setting in use"
        events.add("reload", "the config file was reloaded", f"it {what}")
        if postponed:
            log.warning("a change of %s needs a restart", " and ".join(postponed))
            events.add("reload", "a change needs a restart", ", ".join(postponed), warning=True)
        for warning in warnings:
            if warning not in self._warned:
                log.warning("%s", warning)
        self._warned, last = warnings, board.get(SETTINGS)
        board.set(SETTINGS, Revision(last.number + 1 if last else 0, settings))
        self._on_change()


def _digest(content: Content) -> str:
    return content.error or hashlib.sha256(content.data).hexdigest()
