"""Finds the model behind a name that a caller gives."""

import asyncio
import enum
from collections.abc import Callable, Container, Iterable

from gateway.admission.controller import AdmissionController
from gateway.config.settings import Settings
from gateway.errors import DeadlineExceeded, NotFound, Unavailable, quoted
from gateway.health.view import HealthView
from gateway.loading.load_requests import LoadRequests
from gateway.loading.published import LEDGER, LISTING, MISSED
from gateway.loading.use import Uses
from gateway.routing.aliases import Choice, by_weight, ranked, sole
from gateway.runtime.board import Board
from gateway.tensors.model import Model
from gateway.triton.mirror import MirroredCluster

_LOAD_IS_LATE_AFTER_MS = 10_000  # unless hung_after_ms is set


class Fitness(enum.IntEnum):
    """An alias's request goes to a target with the lowest value."""

    SERVES = 0
    UNPROVEN = 1  # its first probe has not ended, its load is late, or it has only failed
    DOWN = 2
    ABSENT = 3


class Resolver:
    def __init__(
        self,
        cluster: MirroredCluster,
        admission: AdmissionController,
        health: HealthView,
        board: Board,
        uses: Uses,
        on_demand: LoadRequests,
    ) -> None:
        self.on_demand = on_demand
        self.uses = uses
        self._board = board
        self._cluster = cluster
        self._admission = admission
        self._health = health

    def known(self, choice: Choice) -> Model | None:
        model = self._cluster.known(*choice)
        return None if model and self.uses[model.name].closed else model

    async def loadable(self, settings: Settings) -> frozenset[str]:
        """The models that a request could cause to be loaded, and those that are."""
        if not settings.loading.on_demand:
            return frozenset()
        await self.on_demand.list_models()
        return self._board.get(LISTING).names

    def is_cold(self, settings: Settings, choice: Choice) -> bool:
        """Whether a request would cause a load, by the last index."""
        name, version = choice
        if not (settings.loading.on_demand and name in self._board.get(LISTING).names):
            return False
        may_exist = not version or (version.isascii() and version.isdigit())
        return may_exist and not self.known(Choice(name))

    def is_coming(self, name: str) -> bool:
        return name in self._board.get(MISSED).union(self._board.get(LEDGER).being_loaded())

    async def needs_load(self, settings: Settings, choice: Choice) -> bool:
        if settings.loading.on_demand and not self.known(choice):
            if choice.model not in self._board.get(LISTING).names:
                await self.on_demand.list_models()
            return self.is_cold(settings, choice)
        return False

    def fitness(self, settings: Settings, choice: Choice) -> Fitness:
        if not (model := self.known(choice)):
            if not self.is_cold(settings, choice):
                return Fitness.ABSENT
            if self.on_demand.failure(choice.model):
                return Fitness.DOWN
            set_ms = settings.for_model(choice.model).hung_after_ms or settings.health.hung_after_ms
            late_after = (set_ms or _LOAD_IS_LATE_AFTER_MS) / 1000
            late = self.on_demand.loading_for(choice.model) > late_after
            return Fitness.UNPROVEN if late else Fitness.SERVES
        if not self._admission.available(model):
            return Fitness.DOWN
        if self._health.only_fails(model.key):
            return Fitness.UNPROVEN
        proven = settings.loading.on_demand or model.key in self._health.proven
        return Fitness.SERVES if proven else Fitness.UNPROVEN

    def choose(self, settings: Settings, choices: Iterable[Choice]) -> Choice:
        """The first of the fittest."""
        unfit: dict[Choice, Fitness] = {}
        for choice in choices:
            if (fitness := self.fitness(settings, choice)) is Fitness.SERVES:
                return choice
            unfit[choice] = fitness
        return min(unfit, key=unfit.__getitem__)

    def first(self, settings: Settings, name: str, version: str, key: bytes) -> Choice:
        """Where a new request to an alias goes. One target in use needs no weighing."""
        only = sole(settings.aliases, name) if not version else None
        return only or self.choose(settings, ranked(settings.aliases, name, version, key))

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
        """`name` is what the caller gave, and `choice` is where it leads. It loads nothing."""
        cluster, is_alias = self._cluster, name in settings.aliases
        others = [
            *settings.aliases,
            *(self._board.get(LISTING).names if settings.loading.on_demand else ()),
        ]
        if not may_use(name):
            cluster.any_live()
            raise cluster.not_found(name, may_use, others)
        try:
            model = await cluster.find(*choice, may_use, others)
        except NotFound as error:
            if self.is_coming(choice.model) and not cluster.holders(choice.model):
                raise Unavailable(f'model "{choice.model}" is being loaded; retry') from None
            if settings.loading.on_demand and (unlisted := self._board.get(LISTING).error):
                raise Unavailable(f"no model can be loaded: {unlisted}") from None
            error.message += f" (a target of the alias {quoted(name)})" * is_alias
            raise
        if self.uses[model.name].closed:
            raise NotFound(f"Request for unknown model: '{model.name}' is being unloaded")
        return model

    async def load_to_describe(self, settings: Settings, name: str) -> None:
        """Triton gives the metadata and the config only of a model that is loaded."""
        try:
            async with asyncio.timeout(min(settings.timeout_ms, settings.max_timeout_ms) / 1000):
                await self.on_demand.wait_until_open(name)
                self.uses[name].begin()
                try:
                    await self.on_demand.load(name, settings.limits.max_queued_requests)
                finally:
                    self.uses[name].end()
        except TimeoutError:
            raise DeadlineExceeded(f'model "{name}" is still loading (timeout_ms); retry') from None

    async def load_again(self, settings: Settings, name: str, gone: bool) -> bool:
        """For a request that found no replica to run on. `gone`: Triton said that it has none."""
        if not gone and len(self._cluster.holders(name)) == len(self._cluster.live()):
            return False
        await self.on_demand.load(name, settings.limits.max_queued_requests)
        return True
