"""Turns the health snapshot into where requests may go. No I/O."""

from collections import defaultdict

from gateway.admission.capacity import Standby
from gateway.admission.controller import HealthAdvice
from gateway.health import explain
from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import ModelHealth

_STALE_AFTER = 4  # seconds without an evaluation, as when the worker that does it has frozen
_FAILURES, _TRIED_AGAIN_AFTER = 3, 30.0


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


def only_failing(snapshot: HealthSnapshot, now: float) -> set[str]:
    """The keys of models that have failed several requests, the last of late, and served none.

    That is no proof of a fault, since the input may have been bad. So they are tried again.
    """
    found: defaultdict[str, list[ModelHealth]] = defaultdict(list)
    for replica in snapshot.replicas.values():
        for key, health in replica.models.items():
            found[key].append(health)
    return {
        key
        for key, all_replicas in found.items()
        if not any(each.served for each in all_replicas)
        and sum(each.failed for each in all_replicas) >= _FAILURES
        and any(each.error_at > now - _TRIED_AGAIN_AFTER for each in all_replicas)
    }


def _standby(health: ModelHealth, on_demand: bool) -> Standby:
    if health.paused or (health.returning and not health.warm and not on_demand):
        return Standby.PAUSED
    return Standby.NO if health.warm else Standby.COLD
