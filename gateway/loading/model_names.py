"""Keeps the settings of models fitted to the names that Triton has, and logs those that misfit."""

from gateway.config.live import LiveSettings
from gateway.config.variables import ambiguous_variables, fitted, misspelt_names
from gateway.loading.ledger import Ledger
from gateway.loading.repository import Repository
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.logs import log
from gateway.triton.cluster import Cluster


class ModelNames:
    def __init__(
        self,
        settings: LiveSettings,
        state_dir: SharedStateDir,
        cluster: Cluster,
        repository: Repository,
        ledger: Ledger,
    ) -> None:
        self._settings = settings
        self._state_dir = state_dir
        self._cluster = cluster
        self._repository = repository
        self._ledger = ledger
        self._followed: tuple[object, set[str]] = None, set()

    def follow(self) -> None:
        before = self._settings.current
        if not (before.models or before.from_variables):
            return
        # A model that is being reloaded counts, or its variable would pass to its namesake.
        names = self._cluster.names().union(self._ledger.loading())
        names |= self._repository.names if before.loading.on_demand else set()
        if before is self._followed[0] and names == self._followed[1]:
            return
        now = self._settings.current = fitted(before, names)
        self._followed = now, names
        if before.from_variables and now.from_variables:
            for spelling, found in now.from_variables.fits.items():
                if len(found) > 1 and not before.from_variables.fits[spelling]:
                    # Requests that waited for these models to appear still hold `before`.
                    before.models.pop(spelling, None)
        for warning in (*ambiguous_variables(now), *misspelt_names(now, names).values()):
            if self._state_dir.first_time(warning):
                log.warning("%s", warning)
