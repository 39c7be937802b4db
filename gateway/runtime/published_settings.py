"""Hands reloaded settings from the process that follows the config file to all the others."""

import json
import os
from dataclasses import asdict, dataclass

from gateway.config.reload import without_restart
from gateway.config.settings import Settings
from gateway.runtime.state_dir import SharedStateDir

APPLY_EVERY = 0.2


@dataclass(slots=True)
class Reloads:
    ok: int = 0
    error: int = 0
    problem: str = ""  # why the file, as it is now, is not in use
    digest: str = ""  # of the file as it was last read
    revision: str = ""  # of the settings


class PublishedSettings:
    def __init__(self, state_dir: SharedStateDir) -> None:
        self._state_dir = state_dir
        self._revision = ""

    def reloads(self) -> Reloads:
        return Reloads(**self._state_dir.read("reloads") or {})

    def write(self, reloads: Reloads, settings: Settings | None = None) -> None:
        if settings:
            reloads.revision = os.urandom(8).hex()
            # As text, because a probe may hold numbers that orjson cannot.
            text = json.dumps(settings.model_dump(), default=str)
            self._state_dir.write("settings", [reloads.revision, text])
        self._state_dir.write("reloads", asdict(reloads))

    def read(self) -> Settings | None:
        """None if nothing was published since the last call."""
        if self.reloads().revision == self._revision:
            return None
        revision, text = self._state_dir.read("settings") or (self._revision, "")
        if revision == self._revision:  # it is being written again
            return None
        self._revision = revision
        return Settings.model_validate(json.loads(text))

    def updated(self, in_use: Settings) -> Settings:
        """`in_use` itself, if nothing has changed."""
        published = self.read()
        return without_restart(in_use, published)[0] if published else in_use
