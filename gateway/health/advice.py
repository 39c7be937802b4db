"""Turns a model's health into where requests may go. No I/O."""

from collections.abc import Collection

from gateway.admission.capacity import Standby
from gateway.admission.controller import Advice
from gateway.health import explain
from gateway.health.state import ModelHealth
from gateway.tensors.model import Model

_FAILURES, _TRIED_AGAIN_AFTER = 3, 30.0


def routing_advice(
    model: Model, health: ModelHealth | None, quote: bool = True, on_demand: bool = False
) -> Advice:
    """With `on_demand`, a new model serves its callers before its first probe."""
    if health and health.down:
        return Advice(fault=f"{health.state}: {explain.reason(health, quote)}")
    if health and health.evidence.warm:
        return Advice()
    # A batching model that health has yet to see is about to get its first probe.
    waits = health.evidence.returning if health else model.mixes_requests
    return Advice(Standby.PAUSED if waits and not on_demand else Standby.COLD)


def only_fails_until(everywhere: Collection[ModelHealth]) -> float:
    """0, unless the model has failed several requests, and served none on any replica.

    That is no proof of a fault, since the input may have been bad. So it is tried again.
    """
    found = [each.evidence for each in everywhere]
    if any(each.served for each in found) or sum(each.failed for each in found) < _FAILURES:
        return 0.0
    return max(each.error_at for each in found) + _TRIED_AGAIN_AFTER
