"""Finds the model behind a name that a caller gives."""

import enum
from collections.abc import Callable, Container, Iterable

from gateway.admission.controller import AdmissionController
from gateway.config.settings import Settings
from gateway.errors import NotFound, quoted
from gateway.health.monitor import HealthMonitor
from gateway.routing.aliases import Choice, by_weight
from gateway.tensors.model import Model
from gateway.triton.cluster import Cluster


class Fitness(enum.IntEnum):
    """An alias's request goes to a target with the lowest value."""

    SERVES = 0
    UNPROVEN = 1  # its first probe has not ended
    DOWN = 2
    ABSENT = 3


class Resolver:
    def __init__(
        self, cluster: Cluster, admission: AdmissionController, health: HealthMonitor
    ) -> None:
        self._cluster = cluster
        self._admission = admission
        self._health = health

    def known(self, choice: Choice) -> Model | None:
        return self._cluster.known(*choice)

    def fitness(self, settings: Settings, choice: Choice) -> Fitness:
        if not (model := self.known(choice)):
            return Fitness.ABSENT
        if not self._admission.available(model):
            return Fitness.DOWN
        return Fitness.SERVES if model.key in self._health.proven else Fitness.UNPROVEN

    def choose(self, settings: Settings, choices: Iterable[Choice]) -> Choice:
        """The first of the fittest."""
        unfit: dict[Choice, Fitness] = {}
        for choice in choices:
            if (fitness := self.fitness(settings, choice)) is Fitness.SERVES:
                return choice
            unfit[choice] = fitness
        return min(unfit, key=unfit.__getitem__)

    def another(
        self, settings: Settings, choices: Iterable[Choice], tried: Container[tuple[str, str]]
    ) -> Choice | None:
        if untried := [choice for choice in choices if choice not in tried]:
            choice = self.choose(settings, untried)
            return choice if self.fitness(settings, choice) < Fitness.DOWN else None
        return None

    def usual(self, settings: Settings, name: str, version: str = "") -> Choice:
        """What describes the name: for an alias, the heaviest of its targets that serves."""
        if name not in settings.aliases:
            return Choice(name, version)
        return self.choose(settings, by_weight(settings.aliases, name, version))

    async def find(
        self, settings: Settings, may_use: Callable[[str], bool], name: str, choice: Choice
    ) -> Model:
        """`name` is what the caller gave, and `choice` is where it leads."""
        if not may_use(name):
            self._cluster.any_live()
            raise self._cluster.not_found(name, may_use, settings.aliases)
        if name not in settings.aliases:
            return await self._cluster.find(*choice, may_use, settings.aliases)
        try:
            return await self._cluster.find(*choice, lambda n: n == choice.model or may_use(n))
        except NotFound as error:
            raise NotFound(f"{error.message} (a target of the alias {quoted(name)})") from None
