"""Loads a model because a request needs it."""

import asyncio
import copy
from time import monotonic

from gateway.admission import refusals
from gateway.errors import GatewayError, Unavailable
from gateway.health.monitor import HealthMonitor
from gateway.loading.events import Why
from gateway.loading.loader import Loader
from gateway.loading.repository import Repository
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.locks import POLL_EVERY
from gateway.triton.cluster import Cluster
from gateway.triton.control import NoAnswer, Stage
from gateway.triton.replica import Replica, refresh

_OUTLASTS_CALLERS = 10.0  # how long a load still waits for room after its callers have left


class OnDemand:
    def __init__(
        self, cluster: Cluster, health: HealthMonitor, repository: Repository, loader: Loader
    ) -> None:
        self._cluster = cluster
        self._health = health
        self._repository = repository
        self._loader = loader
        self._loads: dict[str, asyncio.Task[GatewayError | None]] = {}
        self._began: dict[str, float] = {}  # of each of them
        self._background = BackgroundTasks()

    async def close(self) -> None:
        await self._background.close()

    def failure(self, name: str) -> Unavailable | None:
        """Why the model failed to load, while no replica may try it again."""
        entries, now = self._loader.ledger.current, monotonic()
        if name not in entries.failures:
            return None
        indexes = self._repository.indexes.items()
        found = [entries.backoff(name, r.address, now) for r, i in indexes if r.up and name in i]
        if not found or not all(found):
            return None
        left, reason = min(filter(None, found))
        error = Unavailable(
            f'model "{name}" failed to load: {reason}; a request after {left:.1f} s tries again'
        )
        error.retry_after = left
        return error

    def loading_for(self, name: str) -> float:
        """For how many seconds this worker has been waiting for the model."""
        return monotonic() - self._began[name] if name in self._began else 0.0

    async def wait_until_open(self, name: str) -> None:
        """A request that counted as work would hold up the unload that it has to wait for."""
        while self._loader.uses[name].closed:
            await asyncio.sleep(POLL_EVERY)

    async def load(self, name: str, max_waiting: int) -> None:
        """Returns once a replica has the model. The load goes on if the caller leaves."""
        if (waiting := self._loader.uses[name].requests - 1) >= max_waiting:
            raise refusals.queue_full(name, waiting, where=" for its load")
        if name not in self._loads:
            if failure := self.failure(name):
                raise failure
            self._began[name] = monotonic()
            self._loads[name] = self._background.start(self._run(name))
        if error := await asyncio.shield(self._loads[name]):
            raise copy.copy(error)

    async def _run(self, name: str) -> GatewayError | None:
        try:
            async with self._loader.lock(name):
                await self._load(name)
        except GatewayError as error:
            return error
        finally:
            del self._loads[name], self._began[name]
        return None

    async def _load(self, name: str) -> None:
        loader, use = self._loader, self._loader.uses[name]

        def patient() -> bool:
            return use.has_requests or monotonic() < use.used_at + _OUTLASTS_CALLERS

        refusal = None
        for _ in range(len(self._cluster.replicas) + 1):
            indexes = await self._repository.read()
            holders = [r for r, index in indexes.items() if index.get(name) is Stage.READY]
            if serving := [replica for replica in holders if not self._is_down(replica, name)]:
                await refresh(serving)  # another worker has loaded it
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
            with loader.ledger.edit() as entries:
                if loader.is_kept(name):
                    entries.wanted[name] = True
                elif not entries.wanted.get(name):
                    entries.wanted.pop(name, None)
            return
        if not indexes:
            self._cluster.any_live()
        if failure := self.failure(name) or refusal or self._repository.error:
            raise failure

    def _is_down(self, replica: Replica, name: str) -> bool:
        health = self._health.snapshot.replicas.get(replica.address)
        newest = health.newest().get(name) if health else None
        return bool(newest and newest.down)
