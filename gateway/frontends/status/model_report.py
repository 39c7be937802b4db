"""The models in /status."""

import re
from collections import Counter, defaultdict
from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status.figures import IDLE, NO_TRAFFIC, Grouped
from gateway.health import explain
from gateway.health.state import ModelHealth, State, newest_version
from gateway.loading.published import LEDGER
from gateway.routing.aliases import Choice
from gateway.telemetry.recent import Count, Series, Traffic
from gateway.triton.restrictions import Protocol

DEGRADED = "degraded"  # it serves, but not in every version or on every replica
LOADING, UNLOADED = "loading", "unloaded"  # only where models are loaded on demand
WELL = (State.UNVERIFIED, LOADING, State.HEALTHY, UNLOADED)
SERVING = (DEGRADED, *WELL)
WORST_FIRST = [State.FAILED, State.HUNG, State.ABSENT, *SERVING]
_NOT_LOADED = "it is not loaded"

Placed = list[tuple[str, ModelHealth]]  # each with its replica's address


class ModelReport:
    def __init__(
        self, directory: Directory, traffic: Traffic, queued: Counter[str], loadable: frozenset[str]
    ) -> None:
        """`loadable` are the models that a request could cause to be loaded."""
        self._worker, self._settings = directory.worker, directory.settings
        self._tenant, self._traffic, self._queued = directory.tenant, traffic, queued
        self._sees_config = directory.access.allows(Protocol.CONFIG)
        self._placed: defaultdict[str, Placed] = defaultdict(list)  # by name
        for address, replica in self._worker.health.snapshot.replicas.items():
            for health in replica.models.values():
                self._placed[health.name].append((address, health))
        ledger = self._worker.link.board.get(LEDGER)
        wanted = {name for name, is_wanted in ledger.wanted.items() if is_wanted}
        self._not_loaded = {
            **dict.fromkeys(loadable, UNLOADED),
            **dict.fromkeys(ledger.failures.keys() & (loadable | wanted), State.FAILED),
            **dict.fromkeys(ledger.being_loaded(), LOADING),
        }

    def models(self) -> list[dict[str, Any]]:
        by_model = Grouped(self._traffic, _model_of)
        figures, used_shm = by_model.figures(history=True), by_model.total(Count.USED_SHM)
        of_versions = Grouped(self._traffic, self._version_of).figures()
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
            state, is_alias = self._state_of(name, placed), name in self._settings.aliases
            # Its newest version is sick, but callers get another, by an alias or by its number.
            used = (each["state"] for each in described if is_alias or each["requests"])
            if state in (State.HUNG, State.FAILED) and any(each in SERVING for each in used):
                state = DEGRADED
            found.append(
                {
                    "name": name,
                    "state": state,
                    **figures.get(name, NO_TRAFFIC),
                    "queued": self._queued[name],
                    "merged": not why_not_merged if self._sees_config else None,
                    "why_not_merged": (why_not_merged or None) if self._sees_config else None,
                    "shared_memory": bool(used_shm.get(name)),
                    "versions": described,
                }
            )
        return found

    def _version_of(self, series: Series) -> tuple[str | None, str]:
        """A request that ended before it had a version would have got the newest."""
        held = () if series.version else self._placed.get(series.model, ())
        return _model_of(series), series.version or newest_version([health for _, health in held])

    def _why_not_merged(self, address: str, health: ModelHealth) -> str:
        # Not `Cluster.known`, which would have the config of every model polled as if in use.
        replica = self._worker.cluster.replicas.get(address)
        model = replica.model(health.name, health.version) if replica else None
        return self._worker.plans.of(model, self._settings).why_not_merged if model else _NOT_LOADED

    def _on_replica(self, address: str, health: ModelHealth) -> dict[str, Any]:
        found = {
            "replica": address,
            "state": health.state,
            "ejected": health.evidence.ejected,
            "since": explain.wall_time(health.since),
            "reason": explain.reason(health, self._tenant.sees_errors),
            "fix": (self._tenant.sees_errors and explain.fix(health)) or None,
        }
        if self._tenant.sees_errors:  # these are of all tenants' requests
            error = explain.request_error(health, self._tenant.admin, quote=True) or None
            found |= {
                "served": health.evidence.served,
                "failed": health.evidence.failed,
                "last_error": error,
            }
        return found

    def state_of_target(self, choice: Choice) -> str:
        placed = self._placed.get(choice.model, [])
        version = choice.version or newest_version([health for _, health in placed])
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


def _model_of(series: Series) -> str | None:
    """None for a request that an alias refused, though a model may have the same name."""
    return None if series.alias == series.model and not series.version else series.model


def name_order(name: str) -> list[str]:
    """Puts shop-2 before shop-10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name]


def sick_first(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rest stay in order of name, so that rows do not move while someone reads them."""

    def rank(entry: dict[str, Any]) -> tuple[int, list[str]]:
        state = entry["state"]
        place = WORST_FIRST.index(State.HEALTHY if state in WELL and state != UNLOADED else state)
        return place, name_order(entry["name"])

    return sorted(entries, key=rank)


def _state(placed: Placed) -> str:
    """That of the newest version on its best replica, or `degraded` if another is sick."""
    if len(placed) == 1 and not placed[0][1].evidence.ejected:
        return placed[0][1].state
    newest = newest_version([health for _, health in placed])
    states = [health.state for _, health in placed if health.version == newest]
    ready = [state for state in (State.HEALTHY, State.UNVERIFIED) if state in states]
    if not ready:
        return min(states, key=WORST_FIRST.index, default=State.ABSENT)
    return (
        DEGRADED
        if any(h.down or h.evidence.ejected or h.replica_is_down for _, h in placed)
        else ready[0]
    )
