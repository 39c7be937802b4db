"""The gateway's one opinion of its replicas and models, and what follows from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.health.state import ModelHealth, ProbeStatus, State

_BEST_FIRST = (State.HEALTHY, State.UNVERIFIED, State.HUNG, State.FAILED, State.ABSENT)


@dataclass(slots=True)
class ReplicaHealth:
    up: bool = False
    problem: str = ""
    needs_restart: str = ""  # why
    models: dict[str, ModelHealth] = field(default_factory=dict)


@dataclass(slots=True)
class HealthSnapshot:
    not_ready: str = "starting"  # why; empty when ready
    replicas: dict[str, ReplicaHealth] = field(default_factory=dict)
    # Those that may be served, so that a model not judged yet is held for its first probe too.
    not_paused: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, note: dict[str, Any] | None) -> "HealthSnapshot":
        if note is None:
            return cls()
        replicas = {
            address: ReplicaHealth(
                **{**entry, "models": {n: ModelHealth(**m) for n, m in entry["models"].items()}}
            )
            for address, entry in note["replicas"].items()
        }
        return cls(note["not_ready"], replicas, note["not_paused"])

    def of(self, name: str) -> dict[str, ModelHealth]:
        """By replica."""
        return {a: r.models[name] for a, r in self.replicas.items() if name in r.models}

    def best(self, name: str) -> ModelHealth | None:
        found = self.of(name).values()
        return min(found, key=lambda health: _BEST_FIRST.index(State(health.state)), default=None)

    def names(self) -> list[str]:
        return sorted({name for replica in self.replicas.values() for name in replica.models})

    def needs_restart(self) -> str:
        return next((r.needs_restart for r in self.replicas.values() if r.needs_restart), "")

    def why_not_ready(self, required: Literal["all", "any"] | list[str]) -> str:
        if not any(replica.up for replica in self.replicas.values()):
            return "no Triton is reachable"
        best = {name: self.best(name) for name in self.names()}
        if required == "all":
            names = [name for name, health in best.items() if health and not health.late]
        else:
            names = [] if required == "any" else required
        for name in names:
            health = best.get(name)
            if health is None:
                return f'model "{name}" is absent: it is not loaded'
            if not health.ready:
                return f'model "{name}" is {health.state}: {health.reason}'
        # An ensemble speaks for its steps.
        if not any(h and h.ready and h.probe_status != ProbeStatus.INDIRECT for h in best.values()):
            return "no model is healthy" if best else "Triton has no model loaded"
        return ""
