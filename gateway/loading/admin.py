"""An admin's load and unload, on every replica."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator, Sequence
from time import monotonic
from typing import Any

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.errors import GatewayError, NotFound, quoted
from gateway.health.snapshot import HealthSnapshot
from gateway.loading.events import Why
from gateway.loading.loader import Loader, ensembles_over, let_workers_see
from gateway.loading.repository import Repository
from gateway.loading.use import LOOK_EVERY
from gateway.routing.aliases import by_weight, listed
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.hub import Hub
from gateway.tenants.tenant import Tenant
from gateway.triton import control
from gateway.triton.control import Stage
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica

_WAITS_FOR_ROOM = 30.0
_ANSWERS_WITHIN = 1.0  # as with Triton, an unload's reply does not wait for long requests
_PENDING = "pending"  # the replica is down, and is brought in line when it returns

Outcomes = dict[tuple[str, str], str | GatewayError]  # by model and replica


class Admin:
    def __init__(
        self,
        settings: LiveSettings,
        cluster: PolledCluster,
        health: HealthSnapshot,
        repository: Repository,
        loader: Loader,
        hub: Hub,
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._health = health
        self._repository = repository
        self._loader = loader
        self._hub = hub
        self._background = BackgroundTasks()

    async def load(self, tenant: Tenant, name: str, parameters: dict[str, Any]) -> dict[str, Any]:
        settings = self._settings.current
        targets = [choice.model for choice in by_weight(settings.aliases, name)]
        names = await self._models(settings, tenant, name, targets)
        return await self._report("load", name, [self._load(each) for each in names])

    async def unload(self, tenant: Tenant, name: str, parameters: dict[str, Any]) -> dict[str, Any]:
        settings = self._settings.current
        dependents, patience = bool(parameters.get("unload_dependents")), settings.timeout_ms / 1000
        targets = [choice.model for choice in listed(settings.aliases, name)]
        names = await self._models(settings, tenant, name, targets)
        work = [self._unload(each, dependents, patience) for each in names]
        return await self._report("unload", name, work)

    async def _models(
        self, settings: Settings, tenant: Tenant, name: str, targets: list[str]
    ) -> list[str]:
        """A model's own name means that model, even if an alias has the name too."""
        self._cluster.any_live()
        if not await self._repository.read() and self._repository.error:
            raise self._repository.error
        known = self._cluster.names() | self._repository.names
        if not tenant.may_use(name) or (name not in known and name not in settings.aliases):
            raise self._cluster.not_found(name, tenant.may_use, known.union(settings.aliases))
        names = [name] if name in known else list(dict.fromkeys(targets))
        if missing := [each for each in names if each not in known]:
            raise NotFound(
                f"the alias {quoted(name)} leads to model {quoted(missing[0])}, which no "
                "repository holds; add the model, or correct the alias"
            )
        return names

    async def _report(
        self, action: str, name: str, work: Sequence[Awaitable[Outcomes]]
    ) -> dict[str, Any]:
        async def run() -> Outcomes:
            return {k: v for found in await asyncio.gather(*work) for k, v in found.items()}

        outcomes = await asyncio.shield(self._background.start(run()))  # the admin may hang up
        rows, said, errors = [], [], []
        for (model, address), outcome in sorted(outcomes.items()):
            row = {"replica": address, "model": model, "result": outcome}
            if isinstance(outcome, GatewayError):
                row |= {"result": "failed", "error": outcome.message}
                errors.append(outcome)
            rows.append(row)
            said.append(f"{address}: {row.get('error', outcome)}")
        if not errors:
            return {"name": name, "replicas": rows}
        error = errors[0]  # which gives the status
        error.message = f"failed to {action} {quoted(name)}; on " + "; on ".join(said)
        error.more = {"replicas": rows}
        raise error

    def _pending(self, name: str) -> Outcomes:
        return {(name, at): _PENDING for at in (*self._cluster.replicas, *self._cluster.unresolved)}

    async def _load(self, name: str) -> Outcomes:
        ledger, outcomes = self._loader.ledger, self._pending(name)
        with ledger.edit() as entries:
            unloaded = entries.wanted.get(name) is False
            if unloaded:
                del entries.wanted[name]  # which ends an unload that still waits for requests
        async with self._loader.lock(name):
            live = self._cluster.live()
            results = await asyncio.gather(*(self._load_on(replica, name) for replica in live))
            outcomes |= {(name, r.address): each for r, each in zip(live, results, strict=True)}
            with ledger.edit() as entries:
                if "loaded" in results:
                    entries.wanted[name] = True
                    for step in entries.steps.get(name, ()):
                        if entries.wanted.get(step) is False:
                            del entries.wanted[step]
                elif unloaded:
                    entries.wanted[name] = False
        await self._hub.sync()
        return outcomes

    async def _load_on(self, replica: PolledReplica, name: str) -> str | GatewayError:
        give_up_at = monotonic() + _WAITS_FOR_ROOM
        try:
            if name not in await control.read_index(replica):
                return NotFound("its repository does not hold the model; copy it there")
            error = await self._loader.load(
                name, [replica], Why.ADMIN, lambda: monotonic() < give_up_at
            )
        except GatewayError as failure:
            error = failure
        return error or "loaded"

    async def _unload(self, name: str, dependents: bool, patience: float) -> Outcomes:
        outcomes, live = self._pending(name), self._cluster.live()
        # The model is closed to callers only where it can then be unloaded.
        checks = await asyncio.gather(*map(_refusal, live))
        able = [replica for replica, error in zip(live, checks, strict=True) if not error]
        outcomes |= {(name, r.address): e or "unloading" for r, e in zip(live, checks, strict=True)}
        if able:
            drained = asyncio.Event()
            work = self._drain_and_unload(name, able, dependents, patience, drained)
            unloading = self._background.start(work)
            await asyncio.wait([unloading], timeout=_ANSWERS_WITHIN)
            if drained.is_set():
                outcomes |= await unloading
        return outcomes

    async def _drain_and_unload(
        self,
        name: str,
        replicas: list[PolledReplica],
        dependents: bool,
        patience: float,
        drained: asyncio.Event,
    ) -> Outcomes:
        """Triton would refuse the requests that still wait in the gateway, so they go first."""
        loader = self._loader
        ensembles = {each for replica in replicas for each in ensembles_over(replica, [name])}
        with loader.ledger.edit() as entries:
            entries.wanted = {n: w for n, w in entries.wanted.items() if not (w and n in ensembles)}
            entries.wanted[name] = False

        def wanted() -> bool:
            return loader.ledger.current.wanted.get(name) is not False

        def has_requests(each: str) -> bool:
            models = [h for h in self._health.all_models() if h.name == each]
            return loader.uses[each].has_requests and not (models and all(h.down for h in models))

        with self._closed([name, *ensembles]):
            give_up_at = monotonic() + patience
            await asyncio.sleep(LOOK_EVERY)  # for a request that came in the same instant
            while any(map(has_requests, [name, *ensembles])) and monotonic() < give_up_at:
                if wanted():
                    return {}
                await asyncio.sleep(LOOK_EVERY)
            drained.set()
            async with loader.lock(name):
                # A load that held the lock may have noted the model as wanted.
                with loader.ledger.edit() as entries:
                    entries.wanted[name] = False
                done = await asyncio.gather(
                    *(self._unload_on(r, name, dependents) for r in replicas)
                )
                await let_workers_see(self._hub, replicas)
        return {(name, r.address): each for r, each in zip(replicas, done, strict=True)}

    async def _unload_on(
        self, replica: PolledReplica, name: str, dependents: bool
    ) -> str | GatewayError:
        try:
            if (await control.read_index(replica)).get(name, Stage.NOT_LOADED) < Stage.LOADING:
                return "not_loaded"
            await self._loader.unload(replica, name, Why.ADMIN, dependents)
        except GatewayError as error:
            return error
        return "unloaded"

    @contextlib.contextmanager
    def _closed(self, names: list[str]) -> Iterator[None]:
        uses = [self._loader.uses[name] for name in names]

        async def keep_closed() -> None:
            while True:
                for use in uses:
                    use.close()
                await asyncio.sleep(0.5)

        keeper = self._background.start(keep_closed())
        with self._loader.ledger.edit() as entries:
            entries.unloading |= {names[0]}
        try:
            yield
        finally:
            keeper.cancel()
            with self._loader.ledger.edit() as entries:
                entries.unloading -= {names[0]}
            for use in uses:
                use.open()


async def _refusal(replica: PolledReplica) -> GatewayError | None:
    try:
        await control.require_control(replica)
    except GatewayError as error:
        return error
    return None
