"""Puts each change of health on the board, logs it with its cause, and adds it to the events."""

import copy
import logging
from collections.abc import Collection, Mapping

from gateway.health import explain
from gateway.health.published import (
    HEALTH,
    HISTORIES,
    REPLICA_HEALTH,
    VERDICT,
    ReplicaVerdict,
    Verdict,
)
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import ModelHealth, State
from gateway.routing.observations import Observations
from gateway.runtime.board import Board
from gateway.telemetry.events import Kind, events
from gateway.telemetry.logs import fields, log
from gateway.triton.failures import RESTRICTION
from gateway.triton.published import Place


def publish(
    board: Board,
    snapshot: HealthSnapshot,
    changed: Collection[Place],
    observations: Mapping[Place, Observations],
) -> None:
    """The board has what was logged last, so a new coordinator repeats nothing."""
    before = dict(board[REPLICA_HEALTH])
    for address, replica in snapshot.replicas.items():
        verdict = ReplicaVerdict(replica.up, replica.problem, replica.needs_restart, replica.since)
        _log_replica(address, before.get(address), verdict)
        board.put(REPLICA_HEALTH, address, verdict)
    had_models = set()
    for address, key in sorted(changed):
        found = snapshot.replicas.get(address)
        old, new = board[HEALTH].get((address, key)), found.models.get(key) if found else None
        if found:
            _log_model(address, found, old, new, address in before and before[address].up)
        elif old:
            had_models.add(address)
        urgent = not (old and new) or _for_routing(old) != _for_routing(new)
        board.put(HEALTH, (address, key), new, urgent)
        if (history := snapshot.histories.get(key)) != board[HISTORIES].get(key):
            board.put(HISTORIES, key, copy.deepcopy(history))
    for address in before.keys() - snapshot.replicas.keys():
        board.put(REPLICA_HEALTH, address, None)
        if address in had_models:
            details = fields(replica=address)
            log.info("Triton has left: its name no longer has this address", extra=details)
            events.add("health", "Triton has left", replica=address)
    if len(board[HISTORIES]) > len(snapshot.histories):
        for key in board[HISTORIES].keys() - snapshot.histories.keys():
            board.put(HISTORIES, key, None)
    _log_readiness(board.get(VERDICT).not_ready, snapshot.not_ready)
    restart = snapshot.needs_restart()
    busy = bool(restart) and _working_models_are_busy(board, observations)
    board.set(VERDICT, Verdict(snapshot.not_ready, restart, busy))


def _for_routing(health: ModelHealth | None) -> object:
    if not health:
        return None
    evidence = health.evidence
    return health.cause, evidence.warm, evidence.returning, bool(evidence.served) or evidence.failed


def _working_models_are_busy(board: Board, observations: Mapping[Place, Observations]) -> bool:
    found = (board[HEALTH].get(place) for place, seen in observations.items() if seen.inside)
    return any(h and not h.replica_is_down and h.evidence.broken_since is None for h in found)


def _log_replica(address: str, old: ReplicaVerdict | None, new: ReplicaVerdict) -> None:
    if new == old:
        return
    # Other reasons for a replica to stay down change often, and need no setting to mend.
    restricted = old and new.problem != old.problem and new.problem.startswith(RESTRICTION)
    if new.up and not (old and old.up):
        log.info("Triton is up", extra=fields(replica=address))
        events.add("health", "Triton is up", replica=address)
    elif not old:
        log.info("waiting for Triton", extra=fields(replica=address, why=new.problem))
    elif new.up != old.up or restricted:
        log.warning("Triton is not reachable: %s", new.problem, extra=fields(replica=address))
        events.add("health", "Triton is not reachable", new.problem, warning=True, replica=address)


def _log_model(
    address: str,
    replica: ReplicaHealth,
    old: ModelHealth | None,
    new: ModelHealth | None,
    was_up: bool,
) -> None:
    if old and not new:
        name, version = old.name, old.version
        label = f'model "{name}"' + f" version {version}" * (name in replica.newest())
        details = fields(model=name, version=version, replica=address, state=State.ABSENT)
        log.info("%s is absent: it was unloaded", label, extra=details)
        events.add("load", "was unloaded", model=name, version=version, replica=address)
    if new and not old and was_up:
        _add_event("load", "was loaded", address, new)
    if not new or new.state == (old.state if old else State.ABSENT):
        return
    details = fields(model=new.name, version=new.version, replica=address, state=new.state)
    why = "; ".join(filter(None, [explain.reason(new, grows=False), explain.fix(new)]))
    versions = (int(each.version) for each in replica.models.values() if each.name == new.name)
    label = explain.label(new, newest=max(versions) == int(new.version))
    level = logging.WARNING if new.down else logging.INFO
    log.log(level, "%s is %s: %s", label, new.state, why, extra=details)
    if not new.replica_is_down:  # the replica's own event says so
        _add_event("health", explain.predicate(new), address, new)


def _log_readiness(before: str, not_ready: str) -> None:
    if not_ready and not before:
        log.warning("not ready: %s", not_ready)
        events.add("health", "the gateway is not ready", not_ready, warning=True)
    elif before and not not_ready:
        log.info("ready")
        events.add("health", "the gateway is ready")


def _add_event(kind: Kind, text: str, address: str, health: ModelHealth) -> None:
    where = {"model": health.name, "version": health.version, "replica": address}
    is_unwell = kind == "health" and health.state != State.HEALTHY
    detail = explain.reason(health, grows=False) if is_unwell else ""
    events.add(kind, text, detail, warning=health.down, **where)
