"""Keeps one replica's model configs fresh, within a budget.

Most reloads show at once, because the model's counters begin again. Reading finds the rest. A
config that has changed on one replica is read on all, so the replicas share the budget.
"""

import random
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from gateway.tensors.model import Model
from gateway.triton.model_config import describe_all

_MAX_AGE_IN_USE, _MAX_AGE_IDLE = 1.0, 4.0
# How many are read again in one round of polls, over all replicas.
_READS_IN_USE, _READS_IDLE = 20, 1

Key = tuple[str, str]  # a name and a version


@dataclass(slots=True)
class ConfigUse:
    """What all replicas share."""

    replicas: int = 1
    used_at: dict[str, float] = field(default_factory=dict)  # by name, of late
    on_change: Callable[[str], None] = lambda name: None


class Configs:
    def __init__(self, read: Callable[[str, str], Awaitable[Any | None]], use: ConfigUse) -> None:
        self.stale: set[str] = set()  # names whose configs the next update must read
        self._read, self._use = read, use
        self._configs: dict[Key, Any] = {}
        self._read_at: dict[Key, float] = {}  # the oldest first
        self._undescribed = True

    def forget(self) -> None:
        self._configs, self._read_at, self._undescribed = {}, {}, True

    def describe_again(self) -> None:
        self._undescribed = True

    async def has_changed(self, model: Model) -> bool:
        """Asks Triton. If so, the next update reads the configs of all the model's versions."""
        known = self._configs.get((model.name, model.version))
        if not known or await self._read(model.name, "") == known:
            return False
        self.stale.add(model.name)
        return True

    async def update(self, listed: set[Key]) -> dict[str, Model] | None:
        """Returns all models by key, if any has come, gone or changed."""
        configs, stale = self._configs, set(self.stale)
        for key in configs.keys() - listed:
            del configs[key], self._read_at[key]
            self._undescribed = True
        # In any order, so that the replicas come round to a model at different times.
        new = random.sample(unknown := list(listed - configs.keys()), len(unknown))
        due = [key for key in configs if key[0] in stale] if stale else []
        for key in dict.fromkeys([*new, *due, *self._oldest(monotonic())]):
            began = monotonic()
            if config := await self._read(*key):
                if key in configs and configs[key] != config and key[0] not in stale:
                    self._use.on_change(key[0])
                self._undescribed |= configs.get(key) != config
                self._read_at.pop(key, None)
                configs[key], self._read_at[key] = config, began
        self.stale -= stale
        if not self._undescribed:
            return None
        self._undescribed = False
        return {m.key: m for versions in describe_all(configs).values() for m in versions.values()}

    def _oldest(self, now: float) -> Iterable[Key]:
        use, ages = self._use, self._read_at.items()
        idle = zip(range(_share(_READS_IDLE, use.replicas)), ages, strict=False)
        found = [key for _, (key, at) in idle if now - at > _MAX_AGE_IDLE]
        if use.used_at:
            in_use = [
                key
                for key, at in ages
                if use.used_at.get(key[0], 0.0) > at and now - at > _MAX_AGE_IN_USE
            ]
            found += in_use[: _share(_READS_IN_USE, use.replicas)]
        return found


def _share(reads: int, replicas: int) -> int:
    """Rounded by chance, so that a fraction comes true over many polls."""
    return int(reads / replicas + random.random())
