"""Finds the models that have left a replica, though the gateway did not unload them.

A model can unload itself, as vLLM does when its engine dies. To the gateway, an unload on Triton's
own port looks the same.
"""

from weakref import WeakKeyDictionary

from gateway.config.live import LiveSettings
from gateway.loading.loader import Loader
from gateway.loading.work import steps_of
from gateway.runtime.board import Board
from gateway.runtime.setup import SUPERVISOR
from gateway.triton import messages
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica


class MissingModels:
    def __init__(
        self, settings: LiveSettings, board: Board, cluster: PolledCluster, loader: Loader
    ) -> None:
        self._settings = settings
        self._board = board
        self._cluster = cluster
        self._loader = loader
        self._epochs: WeakKeyDictionary[PolledReplica, int] = WeakKeyDictionary()

    def on(self, replica: PolledReplica) -> set[str]:
        """Those that the gateway is to load again."""
        return set(filter(self._is_ours, self._left(replica)))

    def everywhere(self) -> set[str]:
        """Those that no replica has, and that can come back.

        It first notes what is loaded, so that no model counts as ready before it can be missed.
        """
        ledger, live = self._loader.ledger, self._cluster.live()
        if not (ledger.current.wanted or ledger.held or self._owns_loading()):
            return set()
        for replica in live:
            self._follow(replica)
        names = {name for replica in live for name in self.on(replica)}
        return {n for n in names if not (self._cluster.holders(n) or self._has_no_files(n))}

    def _follow(self, replica: PolledReplica) -> None:
        ledger, address, at = self._loader.ledger, replica.address, replica.polled_at
        restarted = self._epochs.setdefault(replica, replica.epoch) != replica.epoch
        self._epochs[replica] = replica.epoch
        held = ledger.held.get(address, {})
        noted = ((name, held.get(name, (False, 0.0))) for name in replica.catalog.models)
        came = [name for name, (loaded, as_of) in noted if not loaded and as_of < at]
        went = [name for name in self._left(replica) if restarted or not self._is_ours(name)]
        ledger.note(address, came, True, at)
        ledger.note(address, went, False, at)
        if steps := {name: sorted(each) for name in came if (each := steps_of(replica, name))}:
            with ledger.edit() as entries:
                entries.steps |= steps

    def _left(self, replica: PolledReplica) -> list[str]:
        held = self._loader.ledger.held.get(replica.address, {})
        gone = held.keys() - replica.catalog.models.keys()
        return [name for name in gone if held[name][0] and held[name][1] < replica.polled_at]

    def _owns_loading(self) -> bool:
        on_demand = self._settings.current.loading.on_demand
        return on_demand or self._board.get(SUPERVISOR).model_control

    def _is_ours(self, name: str) -> bool:
        settings, entries = self._settings.current, self._loader.ledger.current
        if any(entries.wanted.get(each) is False for each in entries.with_steps([name])):
            return False  # an admin has unloaded it, or a step that its load would bring back
        if name in entries.wanted:
            return True
        if not settings.loading.on_demand:
            return self._owns_loading()
        work = self._loader.work
        return work.is_required(name) or work.is_kept(name)  # the others wait for a request

    def _has_no_files(self, name: str) -> bool:
        """Its folder is still there, so it is still tried."""
        failures = self._loader.ledger.current.failures.get(name, {}).values()
        return bool(failures) and all(messages.NO_MODEL.search(why) for _, _, why in failures)
