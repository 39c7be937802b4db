"""Hands the health snapshot from the worker that evaluates to the gateway's other processes."""

from typing import Any

from gateway.health.snapshot import HealthSnapshot
from gateway.runtime.state_dir import SharedStateDir


class SnapshotFile:
    def __init__(self, state_dir: SharedStateDir) -> None:
        self._state_dir = state_dir
        self._published: Any = None
        self._snapshot = HealthSnapshot()

    def write(self, snapshot: HealthSnapshot) -> None:
        self._state_dir.write("health", snapshot)

    def read(self) -> HealthSnapshot:
        """An unchanged snapshot is not built again, which takes milliseconds with many models."""
        if (published := self._state_dir.read("health")) is not self._published:
            self._published, self._snapshot = published, HealthSnapshot.from_json(published)
        return self._snapshot
