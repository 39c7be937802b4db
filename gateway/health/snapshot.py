"""The health of all replicas and models, which every worker shares, and readiness from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.health.state import ModelHealth, ProbeStatus, State

_BEST_FIRST = (State.HEALTHY, State.UNVERIFIED, State.HUNG, State.FAILED, State.ABSENT)


@dataclass(slots=True)
class ReplicaHealth:
    up: bool = False
    problem: str = ""
    needs_restart: str = ""  # the reason; empty if no restart is needed
    models: dict[str, ModelHealth] = field(default_factory=dict)


@dataclass(slots=True)
class HealthSnapshot:
    not_ready: str = "starting"  # the reason; empty when ready
    replicas: dict[str, ReplicaHealth] = field(default_factory=dict)
    # The models that may be served. It is an allow-list so that a new model, which has not been
    # evaluated yet, is also paused for its first probe.
    not_paused: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: dict[str, Any] | None) -> "HealthSnapshot":
        if data is None:
            return cls()
        replicas = {
            address: ReplicaHealth(
                **{**entry, "models": {n: ModelHealth(**m) for n, m in entry["models"].items()}}
            )
            for address, entry in data["replicas"].items()
        }
        return cls(data["not_ready"], replicas, data["not_paused"])

    def of(self, name: str) -> dict[str, ModelHealth]:
        """The model's health on each replica that has it, by address."""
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
        # A step does not count as a ready model. Only its ensemble does.
        if not any(h and h.ready and h.probe_status != ProbeStatus.INDIRECT for h in best.values()):
            return "no model is healthy" if best else "Triton has no model loaded"
        return ""
