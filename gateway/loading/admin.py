"""An admin's load and unload, on every replica."""

import asyncio
from collections.abc import Awaitable, Sequence
from time import monotonic
from typing import Any

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.errors import GatewayError, NotFound, quoted
from gateway.loading.events import Why
from gateway.loading.loader import Loader
from gateway.loading.repository import Repository
from gateway.loading.unloads import ANSWERS_WITHIN, Unloads
from gateway.routing.aliases import by_weight, listed
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.hub import Hub
from gateway.tenants.tenant import Tenant
from gateway.triton import control
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica

WAITS_FOR_ROOM = 30.0
_PENDING = "pending"  # the replica is down, and is brought in line when it returns

Outcomes = dict[tuple[str, str], str | GatewayError]  # by model and replica


class Admin:
    def __init__(
        self,
        settings: LiveSettings,
        cluster: PolledCluster,
        unloads: Unloads,
        repository: Repository,
        loader: Loader,
        hub: Hub,
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._repository = repository
        self._loader = loader
        self._hub = hub
        self._background = BackgroundTasks()
        self._unloads = unloads

    async def load(self, tenant: Tenant, name: str, parameters: dict[str, Any]) -> dict[str, Any]:
        settings = self._settings.current
        targets = [choice.model for choice in by_weight(settings.aliases, name)]
        names = await self._models(settings, tenant, name, targets)
        return await self._report("load", name, [self._load(each) for each in names])

    async def unload(self, tenant: Tenant, name: str, parameters: dict[str, Any]) -> dict[str, Any]:
        settings = self._settings.current
        dependents = bool(parameters.get("unload_dependents"))
        targets = [choice.model for choice in listed(settings.aliases, name)]
        names = await self._models(settings, tenant, name, targets)
        work = [self._unload(each, dependents) for each in names]
        return await self._report("unload", name, work)

    async def _models(
        self, settings: Settings, tenant: Tenant, name: str, targets: list[str]
    ) -> list[str]:
        """A model's own name means that model, even if an alias has the name too."""
        self._cluster.any_live()
        if not await self._repository.read() and self._repository.error:
            raise self._repository.error
        await self._loader.fleet.catch_up()
        known = self._cluster.names() | self._repository.names
        if self._loader.ledger.current.wanted.get(name):
            known |= {name}  # its files may be gone, and only an unload takes that word back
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
            unstored = {"store": "away"} if self._loader.fleet.away else {}
            return {"name": name, "replicas": rows, **unstored}
        error = errors[0]  # which gives the status
        error.message = f"failed to {action} {quoted(name)}; on " + "; on ".join(said)
        error.more = {"replicas": rows}
        raise error

    def _pending(self, name: str) -> Outcomes:
        return {(name, at): _PENDING for at in (*self._cluster.replicas, *self._cluster.unresolved)}

    async def _load(self, name: str) -> Outcomes:
        ledger, fleet, outcomes = self._loader.ledger, self._loader.fleet, self._pending(name)
        if unloaded := ledger.current.wanted.get(name) is False:
            fleet.words.say(name, None)  # which ends an unload that still waits for requests
        async with self._loader.lock(name):
            live = self._cluster.live()
            results = await asyncio.gather(*(self._load_on(replica, name) for replica in live))
            outcomes |= {(name, r.address): each for r, each in zip(live, results, strict=True)}
            await fleet.catch_up()
            if ledger.current.wanted.get(name) is False:
                return outcomes  # an unload has come meanwhile, and has the last word
            if "loaded" in results:
                fleet.words.say(name, True)
                for step in ledger.current.steps.get(name, ()):
                    if ledger.current.wanted.get(step) is False:
                        fleet.words.say(step, None)
            elif unloaded:
                fleet.words.say(name, False)
        await fleet.catch_up()
        await asyncio.wait([self._background.start(fleet.hear_peers())], timeout=ANSWERS_WITHIN)
        await self._hub.sync()
        return outcomes

    async def _load_on(self, replica: PolledReplica, name: str) -> str | GatewayError:
        give_up_at = monotonic() + WAITS_FOR_ROOM
        try:
            if name not in await control.read_index(replica):
                return NotFound("its repository does not hold the model; copy it there")
            error = await self._loader.load(
                name, [replica], Why.ADMIN, lambda: monotonic() < give_up_at
            )
        except GatewayError as failure:
            error = failure
        return error or "loaded"

    async def _unload(self, name: str, dependents: bool) -> Outcomes:
        outcomes, results = self._pending(name), await self._unloads.unload(name, dependents)
        return outcomes | {(name, address): each for address, each in results.items()}
