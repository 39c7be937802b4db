"""Logs each change of health once, with its cause."""

import logging

from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import State
from gateway.telemetry.logs import fields, log


class ChangeLog:
    def __init__(self, already_logged: HealthSnapshot) -> None:
        """`already_logged` is the baseline. Another worker may have logged it."""
        self._remember(already_logged)

    def _remember(self, snapshot: HealthSnapshot) -> None:
        self._ready = not snapshot.not_ready
        self._up = {address: replica.up for address, replica in snapshot.replicas.items()}
        self._states = {
            address: {name: health.state for name, health in replica.models.items()}
            for address, replica in snapshot.replicas.items()
        }

    def log_changes(self, snapshot: HealthSnapshot) -> None:
        for address, replica in snapshot.replicas.items():
            if replica.up and not self._up.get(address):
                log.info("Triton is up", extra=fields(replica=address))
            elif address not in self._up:
                log.info("waiting for Triton", extra=fields(replica=address, why=replica.problem))
            elif replica.up != self._up[address]:
                details = fields(replica=address)
                log.warning("Triton is not reachable: %s", replica.problem, extra=details)
            before = self._states.get(address, {})
            for name, health in replica.models.items():
                if health.state != before.get(name, State.ABSENT):
                    _log_model(address, name, health.state, health.reason)
            for name in before.keys() - replica.models.keys():
                _log_model(address, name, State.ABSENT, "it was unloaded")
        for address in self._up.keys() - snapshot.replicas.keys():
            if self._states[address]:
                log.info(
                    "Triton has left: its name no longer has this address",
                    extra=fields(replica=address),
                )
        if self._ready and snapshot.not_ready:
            log.warning("not ready: %s", snapshot.not_ready)
        elif not self._ready and not snapshot.not_ready:
            log.info("ready")
        self._remember(snapshot)


def _log_model(address: str, name: str, state: str, reason: str) -> None:
    level = logging.WARNING if state in (State.HUNG, State.FAILED) else logging.INFO
    details = fields(model=name, replica=address, state=state)
    log.log(level, 'model "%s" is %s: %s', name, state, reason, extra=details)
