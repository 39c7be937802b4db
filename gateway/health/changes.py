"""Logs each change of health once, with its cause, and adds it to the status page's events."""

import logging

from gateway.health import explain
from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import ModelHealth, State
from gateway.telemetry.events import Kind, events
from gateway.telemetry.logs import fields, log
from gateway.triton.failures import RESTRICTION


class ChangeLog:
    def __init__(self, already_logged: HealthSnapshot) -> None:
        """`already_logged` is the baseline. Another worker may have logged it."""
        self._remember(already_logged)

    def _remember(self, snapshot: HealthSnapshot) -> None:
        self._ready = not snapshot.not_ready
        self._up = {address: replica.up for address, replica in snapshot.replicas.items()}
        self._problems = {a: replica.problem for a, replica in snapshot.replicas.items()}
        self._states = {
            address: {key: (h.name, h.version, h.state) for key, h in replica.models.items()}
            for address, replica in snapshot.replicas.items()
        }

    def log_changes(self, snapshot: HealthSnapshot) -> None:
        for address, replica in snapshot.replicas.items():
            if replica.up and not self._up.get(address):
                log.info("Triton is up", extra=fields(replica=address))
                events.add("health", "Triton is up", replica=address)
            elif address not in self._up:
                log.info("waiting for Triton", extra=fields(replica=address, why=replica.problem))
            elif replica.up != self._up[address] or self._now_restricted(address, replica.problem):
                details = fields(replica=address)
                log.warning("Triton is not reachable: %s", replica.problem, extra=details)
                text = "Triton is not reachable"
                events.add("health", text, replica.problem, warning=True, replica=address)
            before = self._states.get(address, {})
            for key, health in replica.models.items():
                if key not in before and self._up.get(address):
                    _add_event("load", "was loaded", address, health)
                if health.state != (before[key][2] if key in before else State.ABSENT):
                    _log_model(address, health, replica.newest()[health.name] is health)
            for name, version, _ in (before[key] for key in before.keys() - replica.models.keys()):
                label = f'model "{name}"' + f" version {version}" * (name in replica.newest())
                details = fields(model=name, version=version, replica=address, state=State.ABSENT)
                log.info("%s is absent: it was unloaded", label, extra=details)
                events.add("load", "was unloaded", model=name, version=version, replica=address)
        for address in self._up.keys() - snapshot.replicas.keys():
            if self._states[address]:
                log.info(
                    "Triton has left: its name no longer has this address",
                    extra=fields(replica=address),
                )
                events.add("health", "Triton has left", replica=address)
        if self._ready and snapshot.not_ready:
            log.warning("not ready: %s", snapshot.not_ready)
            events.add("health", "the gateway is not ready", snapshot.not_ready, warning=True)
        elif not self._ready and not snapshot.not_ready:
            log.info("ready")
            events.add("health", "the gateway is ready")
        self._remember(snapshot)

    def _now_restricted(self, address: str, problem: str) -> bool:
        """Other reasons for a replica to stay down change often, and need no setting to mend."""
        return problem != self._problems[address] and problem.startswith(RESTRICTION)


def _log_model(address: str, health: ModelHealth, newest: bool) -> None:
    details = fields(model=health.name, version=health.version, replica=address, state=health.state)
    why = "; ".join(filter(None, [explain.reason(health), explain.fix(health)]))
    level = logging.WARNING if health.down else logging.INFO
    log.log(level, "%s is %s: %s", explain.label(health, newest), health.state, why, extra=details)
    if not health.replica_is_down:  # the replica's own event says so
        _add_event("health", explain.predicate(health), address, health)


def _add_event(kind: Kind, text: str, address: str, health: ModelHealth) -> None:
    where = {"model": health.name, "version": health.version, "replica": address}
    detail = explain.reason(health) if kind == "health" and health.state != State.HEALTHY else ""
    events.add(kind, text, detail, warning=health.down, **where)
