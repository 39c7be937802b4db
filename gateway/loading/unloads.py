"""An admin's unload. It waits for the requests that any gateway has accepted.

The admin's own gateway unloads first. The others then see to the replicas that only they have.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.errors import GatewayError
from gateway.health.snapshot import HealthSnapshot
from gateway.loading.events import Why
from gateway.loading.loader import Loader, let_workers_see
from gateway.loading.use import LOOK_EVERY
from gateway.loading.work import ensembles_over
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.hub import Hub
from gateway.triton import control
from gateway.triton.control import Stage
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica

ANSWERS_WITHIN = 1.0  # as with Triton, an unload's reply does not wait for long requests

Results = dict[str, str | GatewayError]  # by replica


class Unloads:
    def __init__(
        self,
        settings: LiveSettings,
        cluster: PolledCluster,
        health: HealthSnapshot,
        loader: Loader,
        hub: Hub,
    ) -> None:
        self._settings, self._cluster, self._health = settings, cluster, health
        self._loader, self._fleet, self._hub = loader, loader.fleet, hub
        self._background = BackgroundTasks()

    async def unload(self, name: str, dependents: bool) -> Results:
        live = self._cluster.live()
        # The model is closed to callers only where it can then be unloaded.
        checks = await asyncio.gather(*map(_refusal, live))
        results: Results = {r.address: e or "unloading" for r, e in zip(live, checks, strict=True)}
        if able := [replica for replica, error in zip(live, checks, strict=True) if not error]:
            for ensemble in filter(self._loader.ledger.current.wanted.get, _over(able, name)):
                self._fleet.words.say(ensemble, None)
            self._fleet.words.say(name, False, dependents)
            drained, unloading = self._begin(name, able, dependents, leads=True)
            await self._fleet.catch_up()
            await asyncio.wait([unloading], timeout=ANSWERS_WITHIN)
            if drained.is_set():
                results |= await unloading
        return results

    def follow(
        self, name: str, replicas: list[PolledReplica], dependents: bool, in_any_case: bool = False
    ) -> asyncio.Task[Results]:
        """Another gateway's. With `in_any_case`, a load that came after it does not end it."""
        return self._begin(name, replicas, dependents, False, in_any_case)[1]

    def _begin(
        self,
        name: str,
        replicas: list[PolledReplica],
        dependents: bool,
        leads: bool,
        in_any_case: bool = False,
    ) -> tuple[asyncio.Event, asyncio.Task[Results]]:
        """Closes the model at once, so that this gateway's next row can say so."""
        fleet, names, drained = self._fleet, [name, *_over(replicas, name)], asyncio.Event()
        whole, draining = contextlib.ExitStack(), contextlib.ExitStack()
        whole.enter_context(self._closed(names))
        whole.enter_context(draining)
        draining.enter_context(_listed(fleet.draining, name))
        if leads:
            whole.enter_context(_listed(fleet.unloading, name))

        give_up_at = monotonic() + self._settings.current.timeout_ms / 1000

        def stands() -> bool:
            return in_any_case or self._loader.ledger.current.wanted.get(name) is False

        def peers_come_first() -> bool:
            if fleet.away:
                return False
            return fleet.peers.are_draining(name) or (not leads and fleet.peers.are_unloading(name))

        async def wait_while(busy: Callable[[], bool]) -> None:
            while stands() and busy() and monotonic() < give_up_at:
                await asyncio.sleep(LOOK_EVERY)

        async def run() -> Results:
            with whole:
                await asyncio.sleep(LOOK_EVERY)  # for a request that came in the same instant
                # Triton would refuse the requests that still wait in a gateway, so they go first.
                await wait_while(lambda: any(map(self._has_requests, names)))
                draining.close()
                await fleet.hear_peers()
                await wait_while(peers_come_first)
                if not stands():
                    return {}
                drained.set()
                async with self._loader.lock(name):
                    work = (self._unload_on(each, name, dependents, stands) for each in replicas)
                    done = await asyncio.gather(*work)
                    if leads and "unloaded" in done and stands():
                        fleet.words.say(name, False, unloaded=True)
                    await let_workers_see(self._hub, replicas)
            return {each.address: result for each, result in zip(replicas, done, strict=True)}

        return drained, self._background.start(run())

    def _has_requests(self, name: str) -> bool:
        models = [each for each in self._health.all_models() if each.name == name]
        return self._loader.uses[name].has_requests and not (models and all(m.down for m in models))

    async def _unload_on(
        self, replica: PolledReplica, name: str, dependents: bool, stands: Callable[[], bool]
    ) -> str | GatewayError:
        try:
            if (await self._loader.stage(replica, name) or Stage.NOT_LOADED) < Stage.LOADING:
                return "not_loaded"
            if not stands():
                return "unloading"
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


def _over(replicas: list[PolledReplica], name: str) -> set[str]:
    return {each for replica in replicas for each in ensembles_over(replica, [name])}


@contextlib.contextmanager
def _listed(names: list[str], name: str) -> Iterator[None]:
    names.append(name)
    try:
        yield
    finally:
        names.remove(name)


async def _refusal(replica: PolledReplica) -> GatewayError | None:
    try:
        await control.require_control(replica)
    except GatewayError as error:
        return error
    return None
