"""What the two models, and their health, mean for a rollout. No I/O."""

from collections.abc import Iterable

from gateway.config.rollout import ModelVersion, Rollout
from gateway.config.settings import Settings
from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import ModelHealth, newest_version
from gateway.rollouts.judge import Cause, Fault
from gateway.tensors.model import Model

_RECOVERS_WITHIN = 10.0  # seconds after `from`, if one cause had both down


def sides(rollout: Rollout) -> list[tuple[str, str]]:
    return [(each.model, each.version) for each in (rollout.from_, rollout.to)]


def why_not_shadowed(rollout: Rollout, settings: Settings, loaded: Iterable[Model]) -> str:
    """Empty if nothing speaks against it. `loaded` are those of its two models that are."""
    names = [name for name, _ in sides(rollout)]
    for model in loaded:
        names += model.names
        if model.acts_on_ids or "text_output" in model.outputs:
            return "the model is a generator"
        if model.sequence_slots:
            return "the model keeps state"
    if not settings.allows_retry(names):
        return "the model has retry: false"
    if names[0] == names[1] and settings.for_model(names[0]).max_inflight == 1:
        return "a shadow would take the only place of max_inflight"
    return ""


def health_fault(rollout: Rollout, snapshot: HealthSnapshot, now: float) -> Fault | None:
    """A sick target gets no requests, so its figures would never show it.

    What stops both sides is not found in both at the same moment, and neither is its end.
    """
    if not ((new := _health_of(rollout.to, snapshot)) and all(each.down for each in new)):
        return None
    by = max(now - _RECOVERS_WITHIN, *(each.since for each in new))
    old = _health_of(rollout.from_, snapshot)
    if any(each.ready and each.since <= by and not each.evidence.stalled for each in old):
        return Fault(Cause.HEALTH, f"to is {new[0].state} on every replica that has it")
    return None


def _health_of(side: ModelVersion, snapshot: HealthSnapshot) -> list[ModelHealth]:
    found = [h for h in snapshot.all_models() if h.name == side.model and not h.replica_is_down]
    version = side.version or newest_version(found)
    return [each for each in found if each.version == version]
