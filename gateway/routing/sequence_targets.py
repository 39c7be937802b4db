"""Remembers which model and version each sequence began on, for all of a gateway's workers."""

from collections.abc import Hashable
from itertools import chain

from gateway.routing.aliases import Choice
from gateway.routing.sequence_table import ENDED, Seen, SequenceTable, digest
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.triton.mirror import MirroredCluster


class SequenceTargets:
    def __init__(self, cluster: MirroredCluster, numbers: SharedNumbers) -> None:
        self._cluster = cluster
        self._table = SequenceTable(numbers, "sequence-targets")

    def record(
        self, name: str, sequence: Hashable, target: Choice | None, until: float, as_of: float
    ) -> None:
        """`name` is what the caller gave. With no `target`, the sequence is forgotten."""
        seen = Seen(digest(target.model), int(target.version), until) if target else ENDED
        self._table.record((name, sequence), seen, as_of)

    def find(self, name: str, sequence: Hashable) -> Choice | None:
        """Any loaded model may be the answer, since the alias may have changed meanwhile."""
        if not (seen := self._table.find((name, sequence))):
            return None
        stateful = (
            model.name
            for replica in self._cluster.replicas.values()
            for model in replica.catalog.by_key.values()
            if model.sequence_slots
        )
        found = next((each for each in chain([name], stateful) if digest(each) == seen.model), None)
        return Choice(found, str(seen.place)) if found else None
