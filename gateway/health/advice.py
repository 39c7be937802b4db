"""Turns the health snapshot into where requests may go. No I/O."""

from gateway.admission.capacity import Standby
from gateway.admission.controller import HealthAdvice
from gateway.health import explain
from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import ModelHealth

_STALE_AFTER = 4  # seconds without an evaluation, as when the worker that does it has frozen


def routing_advice(
    snapshot: HealthSnapshot,
    restarting: bool,
    now: float,
    quote: bool = True,
    on_demand: bool = False,
) -> HealthAdvice:
    advice = HealthAdvice(stale=0 < snapshot.evaluated_at < now - _STALE_AFTER, on_demand=on_demand)
    for address, replica in snapshot.replicas.items():
        for key, health in replica.models.items():
            advice.standby[address, key] = _standby(health, on_demand)
            if health.down:
                advice.unhealthy[address, key] = f"{health.state}: {explain.reason(health, quote)}"
            elif restarting:
                advice.unhealthy[address, key] = "unavailable while Triton is restarted"
    return advice


def _standby(health: ModelHealth, on_demand: bool) -> Standby:
    if health.paused or (health.returning and not health.warm and not on_demand):
        return Standby.PAUSED
    return Standby.NO if health.warm else Standby.COLD
