"""What happens to models with no request: they are restored, tidied away, and reloaded to heal."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Hashable, Set
from functools import partial
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.errors import GatewayError
from gateway.loading.alias_log import AliasLog
from gateway.loading.events import Why
from gateway.loading.loader import Loader, let_workers_see
from gateway.loading.missing import MissingModels
from gateway.loading.published import MISSED, may_be_absent
from gateway.loading.repository import Repository
from gateway.loading.room import UNLOAD_IS_STUCK_AFTER
from gateway.loading.words import News
from gateway.loading.work import ensembles_over, steps_of
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.hub import Hub
from gateway.runtime.setup import SUPERVISOR
from gateway.runtime.supervised import Supervised
from gateway.triton import control
from gateway.triton.control import Stage
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica

_REVIEW_EVERY = 0.5
_INDEX_MAX_AGE = 10.0
_RESTORE_EVERY = 2.0  # while a model is missing
_REST_AFTER_ERROR = 30.0
_JUST_USED = 5.0


class Upkeep:
    def __init__(
        self,
        settings: LiveSettings,
        cluster: PolledCluster,
        repository: Repository,
        loader: Loader,
        hub: Hub,
    ) -> None:
        self.may_be_absent = frozenset[str]()
        # The models that left by themselves and are being brought back, each with its steps.
        self.missing: dict[str, list[str]] = {}
        self._settings = settings
        self._board = hub.board
        self._cluster = cluster
        self._repository = repository
        self._loader = loader
        self._hub = hub
        self._listed_for: object = None
        # Each replica's epoch and models. To a new coordinator, the last one's have not restarted.
        self._seen = {each: (each.epoch, set(each.catalog.models)) for each in cluster.live()}
        with loader.ledger.edit() as entries:  # and it ends the unloads that were under way
            self._due, entries.unloading = set(entries.unloading), frozenset()
        loader.fleet.words.on_news.append(self._follow_word)
        self._filled: tuple[PolledReplica, int] | None = None  # the last Triton that started empty
        self._missing = MissingModels(settings, hub.board, cluster, loader)
        self._alias_log = AliasLog(cluster)
        self._jobs: set[Hashable] = set()
        self._supervised = Supervised("loading")
        self._background = BackgroundTasks()

    async def start(self) -> None:
        await self._loader.fleet.start()
        await self._list_models()
        self._background.repeat("model list", _REVIEW_EVERY, self._list_models)
        self._background.repeat("loading", _REVIEW_EVERY, self._review)

    def follow_models(self) -> None:
        """Call it before health judges a change of the models."""
        names, entries = self._missing.everywhere(), self._loader.ledger.current
        self.missing = {name: entries.steps.get(name, []) for name in names}
        self.may_be_absent = may_be_absent(self._board, self._settings.current.loading.on_demand)
        self._board.set(
            MISSED, frozenset[str]().union(*map(self._missing.on, self._cluster.live()))
        )

    def rests(self, name: str) -> bool:
        """Whether routine probes leave it alone, so that it can be seen to be idle.

        Another gateway takes our probes for use, as we do the calls that they cause in Triton.
        """
        loading = self._settings.current.loading
        idle_after = _JUST_USED if self._loader.fleet.away else (loading.idle_ms or 0) / 1000
        if not (loading.on_demand and idle_after):
            return False
        use = self._loader.uses[name]
        idle = 0 < use.used_at < monotonic() - idle_after
        return idle and not (use.has_requests or self._loader.work.is_kept(name))

    async def reload(self, address: str, name: str, spared: set[str]) -> bool:
        """To load a model whose files are unchanged does nothing, so it is unloaded first."""
        if not (replica := self._cluster.replicas.get(address)):
            return False
        loader, names = self._loader, [name, *steps_of(replica, name) - spared]
        ensembles = [each for each in ensembles_over(replica, names) if each not in names]
        if await self._peer_reloads(address, name):
            return True
        async with loader.lock(name):
            with contextlib.ExitStack() as stack:
                for each in (*names, *ensembles):
                    stack.enter_context(loader.ledger.reservation(address, each))
                try:
                    if await loader.stage(replica, name) is not Stage.READY:
                        return True  # it has been unloaded meanwhile
                    for each in names:
                        await loader.unload(replica, each, Why.HEAL)
                except GatewayError:
                    return False
                # So that each gives up its calls to the old one.
                await let_workers_see(self._hub, [replica])
                # Triton brings the other ensembles back with their steps.
                error = await loader.load_now(replica, name, Why.HEAL)
                await self._hub.sync()
        return not error

    async def _peer_reloads(self, address: str, name: str) -> bool:
        """It has seen the same fault. Returns once it has finished."""
        fleet, waited = self._loader.fleet, False
        await fleet.catch_up()
        while name in fleet.peers.being_loaded(address) and not fleet.away:
            waited = True
            await asyncio.sleep(_REVIEW_EVERY)
        return waited

    def _follow_word(self, news: News) -> None:
        """Of another gateway's. `Following` sees to an unload, which must wait for requests."""
        if news.word.wanted:
            self._due.add(news.name)
        elif news.word.wanted is None:  # it may have been evicted, and is then not missed
            for address, held in list(self._loader.ledger.held.items()):
                self._loader.ledger.note(address, held.keys() & {news.name}, False, monotonic())
        elif self._cluster.holders(news.name):
            self.may_be_absent |= {news.name}

    async def _list_models(self) -> None:
        settings = self._settings.current
        if settings.loading.on_demand:
            now = settings, [(replica, replica.epoch) for replica in self._cluster.live()]
            if now != self._listed_for or monotonic() - self._repository.read_at > _INDEX_MAX_AGE:
                self._listed_for = now
                await self._repository.read()

    def _review(self) -> None:
        settings, loader = self._settings.current, self._loader
        self.follow_models()
        loader.keep_only(self._cluster.replicas, self._cluster.names() | self._repository.names)
        self._alias_log.review(settings.aliases)
        started_empty = self._board.get(SUPERVISOR).started_empty
        before, self._seen = self._seen, {}
        due_anywhere, self._due = self._due, set()
        for replica in self._cluster.live():
            epoch, known = before.get(replica, (0, set()))
            loaded = set(replica.catalog.models)
            self._seen[replica] = replica.epoch, loaded
            returned = epoch != replica.epoch
            if started_empty and self._filled != (replica, replica.epoch):
                self._start("fill", partial(self._want_all, replica))
            entries = loader.ledger.current
            differ = {name for name, each in entries.wanted.items() if each != (name in loaded)}
            due = frozenset(differ if returned else differ & due_anywhere)
            for names, is_due in ((due, True), (set(filter(entries.wanted.get, differ)), False)):
                if names:
                    job = partial(self._restore_all, replica, names, is_due)
                    self._start(("restore", replica, is_due and due), job)
            for name in self._missing.on(replica):
                self._start((replica, name), partial(self._bring_back, replica, name))
            if settings.loading.on_demand:
                loader.work.activity.add(replica, replica.catalog.counters, replica.polled_at)
                loader.work.find_others()
                for use in [loader.uses[name] for name in loaded - known]:
                    if use.used_at < monotonic() - _JUST_USED:
                        use.touch()  # someone else has loaded it, and it is not idle yet
                if loader.room.has_surplus(replica):
                    self._start(replica, partial(loader.room.tidy, replica))

    def _start(self, key: Hashable, job: Callable[[], Coroutine[None, None, None]]) -> None:
        async def run() -> None:
            with self._supervised:
                try:
                    await job()
                except control.ControlOff:  # this and other errors of a load or unload are logged
                    await asyncio.sleep(_REST_AFTER_ERROR)
                except GatewayError:
                    await asyncio.sleep(_RESTORE_EVERY)
            self._jobs.discard(key)

        if key not in self._jobs:
            self._jobs.add(key)
            self._background.start(run())

    async def _want_all(self, replica: PolledReplica) -> None:
        epoch, index = replica.epoch, await control.read_index(replica)
        with self._loader.ledger.edit() as entries:
            entries.wanted = dict.fromkeys(index, True) | entries.wanted
        self._filled = replica, epoch

    async def _bring_back(self, replica: PolledReplica, name: str) -> None:
        loader, give_up_at = self._loader, monotonic() + UNLOAD_IS_STUCK_AFTER
        if loader.ledger.current.backoff(name, replica.address, monotonic()):
            return
        # It keeps its memory until its unload ends.
        while (await control.read_index(replica)).get(name) is Stage.UNLOADING:
            if monotonic() > give_up_at:
                break
            await asyncio.sleep(_REVIEW_EVERY)
        async with loader.lock(name):
            began, stage = monotonic(), await loader.stage(replica, name)
            backoff = loader.ledger.current.backoff(name, replica.address, began)
            if stage in (None, Stage.READY):  # its files have been removed, or it is back
                loader.ledger.note(replica.address, [name], False, began)
            elif stage is not Stage.LOADING and not backoff and name in self._missing.on(replica):
                await loader.load(name, [replica], Why.HEAL, lambda: False)
        await asyncio.sleep(_RESTORE_EVERY)

    async def _restore_all(self, replica: PolledReplica, names: Set[str], due: bool) -> None:
        """One reading of the index rules out the many whose files may have gone."""
        for name in names & (await control.read_index(replica)).keys():
            self._start((replica, name, due), partial(self._restore, replica, name, due))
        await asyncio.sleep(0 if due else _RESTORE_EVERY)

    async def _restore(self, replica: PolledReplica, name: str, returned: bool) -> None:
        """A load on Triton's own port is left alone, until the replica restarts."""
        loader = self._loader
        async with loader.lock(name):
            stage = await loader.stage(replica, name)
            entries = loader.ledger.current
            wanted = entries.wanted.get(name)
            # When one version fails to load, Triton lists the others as unloaded.
            ours = returned or replica.address in entries.failures.get(name, ())
            missing = stage is Stage.NOT_LOADED or (ours and stage is Stage.UNLOADED)
            if wanted is False and returned and stage is Stage.READY:
                await loader.unload(replica, name, Why.RESTORE)
            elif wanted and missing and not entries.backoff(name, replica.address, monotonic()):
                await loader.load(name, [replica], Why.RESTORE, lambda: False)
        await asyncio.sleep(_RESTORE_EVERY)
