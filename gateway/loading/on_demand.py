"""Loads a model because a request needs it."""

import asyncio
from time import monotonic

from gateway.errors import GatewayError, Unavailable
from gateway.health.snapshot import HealthSnapshot
from gateway.loading.events import Why
from gateway.loading.loader import Loader
from gateway.loading.published import load_failure
from gateway.loading.repository import Repository
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Board
from gateway.triton.control import NoAnswer, Stage
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica
from gateway.triton.replica import refresh

_OUTLASTS_CALLERS = 10.0  # how long a load still waits for room after its callers have left


class OnDemand:
    def __init__(
        self,
        board: Board,
        cluster: PolledCluster,
        health: HealthSnapshot,
        repository: Repository,
        loader: Loader,
    ) -> None:
        self._board = board
        self._cluster = cluster
        self._health = health
        self._repository = repository
        self._loader = loader
        self._loads: dict[str, asyncio.Task[GatewayError | None]] = {}
        self._background = BackgroundTasks()

    async def load(self, name: str) -> None:
        """Returns once a replica has the model. The load goes on if its worker dies."""
        if name not in self._loads:
            self._loads[name] = self._background.start(self._run(name))
        if error := await asyncio.shield(self._loads[name]):
            raise error

    async def _run(self, name: str) -> GatewayError | None:
        try:
            async with self._loader.lock(name):
                await self._load(name)
        except GatewayError as error:
            return error
        finally:
            del self._loads[name]
        return None

    async def _load(self, name: str) -> None:
        loader, use = self._loader, self._loader.uses[name]

        def patient() -> bool:
            return use.has_requests or monotonic() < use.used_at + _OUTLASTS_CALLERS

        await loader.fleet.catch_up()
        entries = loader.ledger.current
        if entries.wanted.get(name) is False and name not in entries.unloading:
            loader.fleet.words.say(name, None)  # the load stores that before it begins
        refusal = None
        for _ in range(len(self._cluster.replicas) + 1):
            indexes = await self._repository.read()
            holders = [r for r, index in indexes.items() if index.get(name) is Stage.READY]
            if serving := [replica for replica in holders if not self._is_down(replica, name)]:
                await refresh(serving)  # someone else has loaded it
                return
            entries, now = loader.ledger.current, monotonic()
            others = [r for r, index in indexes.items() if name in index and r not in holders]
            others = [each for each in others if not entries.backoff(name, each.address, now)]
            if not others:
                break
            begun = [each for each in others if indexes[each][name] is Stage.LOADING]
            try:
                if await loader.load(name, begun or others, Why.REQUEST, patient):
                    continue
            except GatewayError as error:
                message = f'model "{name}" cannot be loaded: {error.message}'
                refusal = Unavailable(message, detail=error.detail)
                if isinstance(error, NoAnswer):
                    continue  # the replica was lost while it made room, and another may serve
                raise refusal from None
            if loader.work.is_kept(name):
                with loader.ledger.edit() as entries:
                    entries.wanted.setdefault(name, True)
            return
        if not indexes:
            self._cluster.any_live()
        if (
            failure := load_failure(self._board, name, monotonic())
            or refusal
            or self._repository.error
        ):
            raise failure

    def _is_down(self, replica: PolledReplica, name: str) -> bool:
        health = self._health.replicas.get(replica.address)
        newest = health.newest().get(name) if health else None
        return bool(newest and newest.down)
