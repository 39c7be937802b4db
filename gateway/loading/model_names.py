"""Keeps a process's settings fitted to the names that Triton has."""

from typing import Any

from gateway.config.live import LiveSettings
from gateway.config.variables import fitted
from gateway.loading.published import LEDGER, LISTING
from gateway.runtime.board import Board
from gateway.triton.cluster import Cluster


class ModelNames:
    def __init__(self, settings: LiveSettings, board: Board, cluster: Cluster[Any]) -> None:
        self.names: set[str] = set()  # known only while some model has settings
        self._settings, self._board, self._cluster = settings, board, cluster
        self._followed: object = None

    def follow(self) -> bool:
        """Returns whether the settings or the names are new."""
        before = self._settings.current
        if not (before.models or before.from_variables):
            return False
        # A model that is being reloaded counts, or its variable would pass to its namesake.
        names = self._cluster.names().union(self._board.get(LEDGER).being_loaded())
        names |= self._board.get(LISTING).names if before.loading.on_demand else set()
        if before is self._followed and names == self.names:
            return False
        now = self._settings.current = fitted(before, names)
        self._followed, self.names = now, names
        if before.from_variables and now.from_variables:
            for spelling, found in now.from_variables.fits.items():
                if len(found) > 1 and not before.from_variables.fits[spelling]:
                    # Requests that waited for these models to appear still hold `before`.
                    before.models.pop(spelling, None)
        return True
