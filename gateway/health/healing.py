"""Whether a sick model is reloaded, or all of Triton must restart. No I/O.

A model is reloaded first. Triton restarts if that fails, if the model is down again before it has
been healthy, or if it has needed too many reloads: each may leave a hung process behind.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.health.state import Cause, ModelHealth, State
from gateway.tensors.model import model_key

_MAX_RELOADS, _REMEMBERED_FOR = 3, 600.0
_CURED_AFTER = 60.0  # for a model that is never verified
_SEEN_WITHIN = 2.0  # after its reload, the new model has a tracker


@dataclass(slots=True)
class Reload:
    sick: ModelHealth  # as it was before
    ended_at: float | None = None
    failed: bool = False
    cured: bool = False
    earlier: list[float] = field(default_factory=list)  # when those before it ended


class Healing:
    """For one run of one Triton."""

    def __init__(self) -> None:
        self.reloads: dict[str, Reload] = {}  # each model's latest

    @property
    def busy(self) -> bool:
        return any(reload.ended_at is None for reload in self.reloads.values())

    def begin(self, sick: ModelHealth, now: float) -> bool:
        """False if another reload would do no good."""
        last, earlier = self.reloads.get(sick.name), []
        if last and last.ended_at is not None:
            earlier = [at for at in (*last.earlier, last.ended_at) if now - at < _REMEMBERED_FOR]
            if not last.cured or len(earlier) >= _MAX_RELOADS:
                return False
        self.reloads[sick.name] = Reload(sick, earlier=earlier)
        return True

    def end(self, name: str, succeeded: bool, now: float) -> None:
        self.reloads[name].ended_at, self.reloads[name].failed = now, not succeeded

    def under_way(self, name: str, now: float) -> Reload | None:
        reload = self.reloads.get(name)
        recent = reload and (reload.ended_at is None or now - reload.ended_at < _SEEN_WITHIN)
        return reload if recent else None

    def in_vain(self, models: dict[str, ModelHealth], now: float) -> Iterator[ModelHealth]:
        """Notes the cures, and yields the models that their reload has not cured."""
        for name, reload in list(self.reloads.items()):
            if reload.ended_at is None:
                continue
            health, age = models.get(model_key(name, reload.sick.version)), now - reload.ended_at
            if age > _REMEMBERED_FOR:
                del self.reloads[name]
            elif reload.cured:
                continue
            elif health is None:
                if reload.failed:
                    yield reload.sick
                reload.cured = not reload.failed and age > _SEEN_WITHIN  # it has been unloaded
            elif health.down:
                if health.cause != Cause.WRONG_OUTPUT and now >= health.evidence.last_deadline:
                    yield health
            else:
                passes = health.state == State.HEALTHY and (
                    health.evidence.serves or health.probes.confirmed
                )
                reload.cured = passes or age > _CURED_AFTER


class ReloadOrder(NamedTuple):
    address: str
    name: str
    spared: set[str]  # those of its steps that stay loaded
    healing: Healing  # to be told when the reload has ended


def working_steps(sick: ModelHealth, models: dict[str, ModelHealth]) -> set[str]:
    """Those that have completed work while their ensemble hung. Others may be using them."""
    evidence = sick.evidence
    if not (evidence.was_hung and evidence.broken_since):
        return set()
    stalled_at = evidence.broken_since - evidence.hung_for / 2
    steps = [models[key] for key in evidence.steps if key in models]
    return {each.name for each in steps if each.evidence.progress_at > stalled_at and not each.down}
