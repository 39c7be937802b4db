"""Which models may be down without harm, because an alias has another target. No I/O."""

from collections.abc import Container, Iterable

from gateway.config.rollout import Aliases
from gateway.health.state import ModelHealth, newest_version
from gateway.routing.aliases import Choice, by_weight, listed
from gateway.tensors.model import model_key


class Cover:
    """Over one replica's models, it decides on restarts. Over all replicas', on readiness."""

    def __init__(
        self, aliases: Aliases, models: Iterable[ModelHealth], loadable: Container[str] = ()
    ) -> None:
        """A `loadable` target that is not loaded counts as ready."""
        self.serving: set[str] = set()  # the aliases that have a target that is ready
        self.down: dict[str, ModelHealth] = {}  # the others that have a loaded target, with one
        self.names: set[str] = set()  # of those that serve, and of all their targets
        self._covered: set[str] = set()  # model keys
        self._by_name: dict[str, list[ModelHealth]] = {}
        for health in models if aliases else ():
            self._by_name.setdefault(health.name, []).append(health)
        for name in aliases:
            choices = by_weight(aliases, name)
            targets = [health for choice in choices for health in self._find(choice)]
            cold = any(c.model in loadable and c.model not in self._by_name for c in choices)
            if cold or any(health.ready for health in targets):
                self.serving.add(name)
                # Every version counts, since one that was rolled back may stay loaded.
                names = {name, *(choice.model for choice in listed(aliases, name))}
                self.names |= names
                for health in (h for each in names for h in self._by_name.get(each, ())):
                    if not health.ready:
                        self._covered |= {
                            model_key(health.name, health.version),
                            *health.evidence.steps,
                        }
            elif targets:
                self.down[name] = targets[0]

    def covers(self, health: ModelHealth) -> bool:
        return model_key(health.name, health.version) in self._covered

    def _find(self, choice: Choice) -> list[ModelHealth]:
        found = self._by_name.get(choice.model, [])
        version = choice.version or newest_version(found)
        return [health for health in found if health.version == version]
