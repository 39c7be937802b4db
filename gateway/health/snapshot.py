"""The health of all replicas and models, and readiness from it. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import Literal

from gateway.config.rollout import Aliases
from gateway.health import explain
from gateway.health.cover import Cover
from gateway.health.probes import ProbeHistory
from gateway.health.published import HEALTH, REPLICA_HEALTH, VERDICT
from gateway.health.state import ModelHealth, State
from gateway.routing.aliases import by_weight
from gateway.runtime.board import Board
from gateway.triton.published import Place

_BEST_FIRST: list[str] = [State.HEALTHY, State.UNVERIFIED, State.HUNG, State.FAILED, State.ABSENT]


@dataclass(slots=True)
class ReplicaHealth:
    up: bool = False
    problem: str = ""
    needs_restart: str = ""  # the reason; empty if no restart is needed
    since: float = 0.0  # when it came up or went down
    models: dict[str, ModelHealth] = field(default_factory=dict)  # by model key

    def newest(self) -> dict[str, ModelHealth]:
        """The newest version of each model, by name."""
        oldest_first = sorted(self.models.values(), key=lambda health: int(health.version))
        return {health.name: health for health in oldest_first}


@dataclass(slots=True)
class HealthSnapshot:
    not_ready: str = "starting"  # the reason; empty when ready
    replicas: dict[str, ReplicaHealth] = field(default_factory=dict)
    histories: dict[str, ProbeHistory] = field(default_factory=dict)  # by model key

    def follow(self, board: Board, places: Iterable[Place]) -> None:
        """Takes in the board's replicas, and its health of these models."""
        before, self.replicas = self.replicas, {}
        for address, verdict in board[REPLICA_HEALTH].items():
            models = before[address].models if address in before else {}
            self.replicas[address] = ReplicaHealth(*verdict, models)
        for address, key in places:
            if replica := self.replicas.get(address):
                if health := board[HEALTH].get((address, key)):
                    replica.models[key] = health
                else:
                    replica.models.pop(key, None)
        self.not_ready = board.get(VERDICT).not_ready

    def all_models(self) -> Iterable[ModelHealth]:
        return (health for replica in self.replicas.values() for health in replica.models.values())

    def best(self, name: str, version: str = "") -> ModelHealth | None:
        """The best state that a request for this model can find on any replica."""
        found = [h for h in self.all_models() if h.name == name and version in ("", h.version)]
        return _best(found) if found else None

    def names(self) -> set[str]:
        return {health.name for health in self.all_models()}

    def has_broken_model(self) -> bool:
        return any(each.state in (State.HUNG, State.FAILED) for each in self.all_models())

    def needs_restart(self) -> str:
        return next((r.needs_restart for r in self.replicas.values() if r.needs_restart), "")

    def why_not_ready(
        self,
        required: Literal["all", "any"] | list[str],
        aliases: Aliases | None = None,
        may_be_absent: Set[str] = frozenset(),
        on_demand: bool = False,
        missing: dict[str, list[str]] | None = None,
    ) -> str:
        """`may_be_absent` are those that an admin has unloaded, or that a request would load.

        `missing` are those that have unloaded themselves, each with the steps that it has.
        """
        missing = missing or {}
        if not any(replica.up for replica in self.replicas.values()):
            return "no Triton is reachable"
        by_name = defaultdict(list)
        for each in self.all_models():
            by_name[each.name].append(each)
        best = {name: _best(found) for name, found in sorted(by_name.items())}
        cover = Cover(aliases or {}, self.all_models(), may_be_absent if on_demand else ())
        best |= cover.down
        if required == "all":
            names = [name for name, health in best.items() if not health.evidence.late]
            steps = {step for each in missing.values() for step in each}
            names += sorted(missing.keys() - steps - cover.names)
        else:
            names = [] if required == "any" else required
        for name in names:
            health = best.get(name)
            if name in cover.serving or (health and cover.covers(health)):
                continue
            absent = health is None or health.state == State.ABSENT
            if absent and may_be_absent & {each.model for each in by_weight(aliases or {}, name)}:
                continue
            if health is None or (absent and name in missing):
                why = (
                    "was unloaded, and is being loaded again"
                    if name in missing
                    else "is not loaded"
                )
                return f'model "{name}" is absent: it {why}'
            if not health.ready:
                return f'model "{name}" is {health.state}: {explain.reason(health, grows=False)}'
        # A step that is probed only through its ensemble does not count. The ensemble does.
        serves = any(h.ready and (h.probes.sample or not h.evidence.step) for h in best.values())
        emptied = may_be_absent and all(h.state == State.ABSENT for h in best.values())
        # An ensemble that is loaded late turns models that have served into steps.
        arriving = any(h.evidence.late and h.evidence.steps for h in best.values())
        if not (serves or cover.serving or on_demand or emptied or arriving):
            return "no model is healthy" if best else "Triton has no model loaded"
        return ""


def _best(found: list[ModelHealth]) -> ModelHealth:
    """Only the newest version counts, since a request that names none never gets an older one."""

    def rank(health: ModelHealth) -> tuple[bool, bool, int, int]:
        gone, absent = health.replica_is_down, health.state == State.ABSENT
        return gone, absent, -int(health.version), _BEST_FIRST.index(health.state)

    return min(found, key=rank)
