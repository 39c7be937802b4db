"""Holds the folder to its size and age, also while nothing is captured. The coordinator runs it."""

from functools import partial
from pathlib import Path

from gateway.capture.disk import on_disk
from gateway.capture.folder import sweep
from gateway.config.capture import Capture
from gateway.config.live import LiveSettings


class Sweeper:
    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        # With those that a reload has left, until they are empty.
        self._folders: dict[Path, Capture] = {}

    async def sweep(self) -> None:
        if (current := self._settings.current.capture).dir:
            self._folders[current.dir] = current
        for folder, settings in reversed(list(self._folders.items())):
            if settings is not current:
                del self._folders[folder]  # for good, if it cannot be read any more
            if await on_disk(partial(sweep, settings)):
                self._folders[folder] = settings
