"""Turns each rollout into an alias, so that all that knows aliases knows rollouts. No I/O."""

from collections.abc import Mapping
from typing import ClassVar

from gateway.config.rollout import Rollout, Target
from gateway.config.settings import Settings
from gateway.rollouts.published import Stage


class _Standby(Target):
    stands_by: ClassVar[bool] = True


class _Other(Target):
    """Its version numbers are another model's, so they are not what a caller means."""

    takes_versions: ClassVar[bool] = False


def stage_of(name: str, rollout: Rollout, stages: Mapping[str, Stage]) -> Stage | None:
    """The settings may have changed a moment before the board."""
    stage = stages.get(name)
    return stage if stage and stage.key == rollout.key else None


def with_rollouts(settings: Settings, stages: Mapping[str, Stage]) -> Settings:
    """`settings` are as the file gives them."""
    if not settings.rollouts:
        return settings
    aliases = {
        name: _targets(rollout, stage_of(name, rollout, stages))
        for name, rollout in settings.rollouts.items()
    }
    return settings.model_copy(update={"aliases": settings.aliases | aliases})


def _targets(rollout: Rollout, stage: Stage | None) -> list[Target]:
    """Both stay listed to the end, so that health covers a sick one, and sequences are found."""
    weight = stage.weight if stage else 0.0
    is_done = bool(stage and weight and not stage.runs)
    other = Target if rollout.from_.model == rollout.to.model else _Other
    old, new = (other, Target) if is_done else (_Standby, other)
    return [
        old(**rollout.from_.model_dump(), weight=100 - weight),
        new(**rollout.to.model_dump(), weight=weight),
    ]
