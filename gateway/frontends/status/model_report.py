"""The models and the aliases in /status."""

from collections import Counter, defaultdict
from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status.figures import IDLE, NO_TRAFFIC, Grouped
from gateway.health import explain
from gateway.health.state import ModelHealth, State
from gateway.routing.aliases import Choice, by_weight, listed
from gateway.telemetry.recent import MINUTE, Count, Traffic

DEGRADED = "degraded"  # it serves, but not in every version or on every replica
LOADING, UNLOADED = "loading", "unloaded"  # only where models are loaded on demand
WELL = (State.UNVERIFIED, LOADING, State.HEALTHY, UNLOADED)
SERVING = (DEGRADED, *WELL)
_WORST_FIRST = [State.FAILED, State.HUNG, State.ABSENT, *SERVING]
_NOT_LOADED = "it is not loaded"

Placed = list[tuple[str, ModelHealth]]  # each with its replica's address


class ModelReport:
    def __init__(
        self, directory: Directory, traffic: Traffic, queued: Counter[str], loadable: set[str]
    ) -> None:
        """`loadable` are the models that a request could cause to be loaded."""
        self._worker, self._settings = directory.worker, directory.settings
        self._tenant, self._traffic, self._queued = directory.tenant, traffic, queued
        self._placed: defaultdict[str, Placed] = defaultdict(list)  # by name
        for address, replica in self._worker.health.snapshot.replicas.items():
            for health in replica.models.values():
                self._placed[health.name].append((address, health))
        ledger = self._worker.resolver.ledger
        wanted = {name for name, is_wanted in ledger.current.wanted.items() if is_wanted}
        self._not_loaded = {
            **dict.fromkeys(loadable, UNLOADED),
            **dict.fromkeys(ledger.current.failures.keys() & (loadable | wanted), State.FAILED),
            **dict.fromkeys(ledger.loading(), LOADING),
        }

    def models(self) -> list[dict[str, Any]]:
        by_model = Grouped(self._traffic, lambda series: series.model)
        figures, used_shm = by_model.figures(history=True), by_model.total(Count.USED_SHM)
        by_version = Grouped(self._traffic, lambda s: (s.model, s.version) if s.version else None)
        of_versions = by_version.figures()
        found = []
        for name in filter(self._tenant.may_use, {*self._placed, *self._not_loaded}):
            versions: dict[str, Placed] = {}
            for address, health in (placed := self._placed.get(name, [])):
                versions.setdefault(health.version, []).append((address, health))
            numbers = sorted(versions, key=int, reverse=True)
            why_not_merged = (
                self._why_not_merged(*versions[numbers[0]][0]) if placed else _NOT_LOADED
            )
            described = [
                {
                    "version": number,
                    "state": _state(versions[number]),
                    **of_versions.get((name, number), IDLE),
                    "replicas": [self._on_replica(*each) for each in versions[number]],
                }
                for number in numbers
            ]
            found.append(
                {
                    "name": name,
                    "state": self._state_of(name, placed),
                    **figures.get(name, NO_TRAFFIC),
                    "queued": self._queued[name],
                    "merged": not why_not_merged,
                    "why_not_merged": why_not_merged or None,
                    "shared_memory": bool(used_shm.get(name)),
                    "versions": described,
                }
            )
        return found

    def _why_not_merged(self, address: str, health: ModelHealth) -> str:
        # Not `Cluster.known`, which would have the config of every model polled as if in use.
        replica = self._worker.cluster.replicas.get(address)
        model = replica.model(health.name, health.version) if replica else None
        return self._worker.merging.why_not(model, self._settings) if model else _NOT_LOADED

    def _on_replica(self, address: str, health: ModelHealth) -> dict[str, Any]:
        found = {
            "replica": address,
            "state": health.state,
            "ejected": health.ejected,
            "since": explain.wall_time(health.since),
            "reason": explain.reason(health, self._tenant.sees_errors),
            "fix": explain.fix(health) or None,
        }
        if self._tenant.sees_errors:  # these are of all tenants' requests
            error = health.error or None
            found |= {"served": health.served, "failed": health.failed, "last_error": error}
        return found

    def aliases(self) -> list[dict[str, Any]]:
        if not (names := list(filter(self._tenant.may_use, self._settings.aliases))):
            return []
        figures = Grouped(self._traffic, lambda series: series.alias or None).figures(history=True)
        by_target = Grouped(self._traffic, lambda s: s[1:] if s.alias and s.version else None)
        went: defaultdict[str, dict[Choice, float]] = defaultdict(dict)
        for (alias, *target), requests in by_target.total(Count.REQUESTS, MINUTE).items():
            if requests:
                went[alias][Choice(*target)] = requests
        return [
            {
                "name": name,
                "state": self._state_of_alias(name),
                **figures.get(name, NO_TRAFFIC),
                "targets": self._targets(name, went[name]),
            }
            for name in names
        ]

    def _state_of_alias(self, name: str) -> str:
        states = [self._state_of_target(each) for each in by_weight(self._settings.aliases, name)]
        worst = min(states, key=_WORST_FIRST.index)
        return DEGRADED if worst not in SERVING and any(s in SERVING for s in states) else worst

    def _state_of_target(self, choice: Choice) -> str:
        placed = self._placed.get(choice.model, [])
        version = choice.version or _newest(placed)
        of_version = [each for each in placed if each[1].version == version]
        return (
            self._state_of(choice.model, of_version) if of_version or not placed else State.ABSENT
        )

    def _state_of(self, name: str, placed: Placed) -> str:
        if not placed:
            return self._not_loaded.get(name, State.ABSENT)
        state = _state(placed)
        is_new = state == State.ABSENT and not all(h.replica_is_down for _, h in placed)
        return LOADING if is_new and name in self._not_loaded else state

    def _targets(self, alias: str, went: dict[Choice, float]) -> list[dict[str, Any]]:
        """An alias that leads to others is shown with the models at the end."""
        wanted = dict.fromkeys(listed(self._settings.aliases, alias), 0.0)
        for choice, share in self._shares(alias, {}).items():
            wanted[choice] = share
        counts: defaultdict[Choice, float] = defaultdict(float)
        for choice, requests in went.items():
            unpinned = Choice(choice.model)
            counts[unpinned if choice not in wanted and unpinned in wanted else choice] += requests
        total = sum(counts.values())
        return [
            {
                "model": choice.model if self._tenant.may_use(choice.model) else None,
                "version": choice.version or None,
                "state": self._state_of_target(choice),
                "configured_share": round(wanted.get(choice, 0.0), 4),
                "real_share": round(counts[choice] / total, 4) if total else None,
                "requests": round(counts[choice]),
            }
            for choice in [*wanted, *(each for each in counts if each not in wanted)]
        ]

    def _shares(self, alias: str, known: dict[str, dict[Choice, float]]) -> dict[Choice, float]:
        if alias not in known:
            aliases, shares = self._settings.aliases, defaultdict[Choice, float](float)
            total = sum(target.weight for target in aliases[alias])
            for target in aliases[alias]:
                nested = target.model != alias and target.model in aliases
                below = self._shares(target.model, known) if nested else {Choice(target.model): 1}
                for (model, version), share in below.items():
                    shares[Choice(model, target.version or version)] += (
                        share * target.weight / total
                    )
            known[alias] = shares
        return known[alias]


def sick_first(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rest stay in order of name, so that rows do not move while someone reads them."""

    def rank(entry: dict[str, Any]) -> tuple[int, str]:
        state = entry["state"]
        place = _WORST_FIRST.index(State.HEALTHY if state in WELL and state != UNLOADED else state)
        return place, entry["name"]

    return sorted(entries, key=rank)


def _newest(placed: Placed) -> str:
    live = [each for each in placed if not each[1].replica_is_down] or placed
    return max((health.version for _, health in live), key=int, default="")


def _state(placed: Placed) -> str:
    """That of the newest version on its best replica, or `degraded` if another is sick."""
    if len(placed) == 1 and not placed[0][1].ejected:
        return placed[0][1].state
    newest = _newest(placed)
    states = [health.state for _, health in placed if health.version == newest]
    ready = [state for state in (State.HEALTHY, State.UNVERIFIED) if state in states]
    if not ready:
        return min(states, key=_WORST_FIRST.index, default=State.ABSENT)
    return (
        DEGRADED if any(h.down or h.ejected or h.replica_is_down for _, h in placed) else ready[0]
    )
