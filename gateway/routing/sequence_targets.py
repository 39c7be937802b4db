"""Remembers which model and version each sequence began on, for all of a gateway's workers."""

from collections.abc import Hashable
from time import monotonic

from gateway.routing.aliases import Choice
from gateway.routing.sequence_table import SequenceTable
from gateway.runtime.state_dir import SharedStateDir
from gateway.tensors.model import Model
from gateway.triton.cluster import Cluster


class SequenceTargets:
    def __init__(self, cluster: Cluster, state_dir: SharedStateDir) -> None:
        self._cluster = cluster
        self._table = SequenceTable(state_dir.path("sequence-targets"))

    def record(self, name: str, sequence: Hashable, model: Model, expiry: float) -> None:
        """`name` is what the caller gave."""
        self._table.record(name, sequence, model.key, expiry)

    def find(self, name: str, sequence: Hashable) -> Choice | None:
        """Any loaded model may be the answer, since the alias may have changed meanwhile."""
        keys = (
            key
            for replica in self._cluster.live()
            for key, model in replica.catalog.by_key.items()
            if model.sequence_slots
        )
        key = self._table.find(name, sequence, keys, monotonic())
        return Choice(*key.rsplit("/", 1)) if key else None
