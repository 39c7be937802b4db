"""Loads or unloads one model on one replica.

A load first takes the model's lock, so that it is made only once, and then reserves its room.
The load itself runs beside other models' loads.
"""

import asyncio
from collections.abc import Callable, Set
from time import monotonic
from weakref import WeakValueDictionary

from gateway.config.live import LiveSettings
from gateway.errors import GatewayError
from gateway.loading.events import Event, Why, record_event
from gateway.loading.fleet import Fleet
from gateway.loading.ledger import Ledger
from gateway.loading.room import Room, never_fits
from gateway.loading.work import Work, ensembles_over, steps_of
from gateway.runtime.board import Board
from gateway.runtime.bytecode import compile_models
from gateway.runtime.hub import Hub
from gateway.runtime.link import SILENT_AFTER
from gateway.runtime.setup import SUPERVISOR
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.store.documents import Store
from gateway.telemetry.metrics import Metrics
from gateway.triton import control, messages
from gateway.triton.control import Stage
from gateway.triton.discovery import PolledCluster
from gateway.triton.ensemble_files import read_steps
from gateway.triton.poller import PolledReplica
from gateway.triton.replica import refresh


class Loader:
    def __init__(
        self,
        settings: LiveSettings,
        board: Board,
        cluster: PolledCluster,
        numbers: SharedNumbers,
        metrics: Metrics,
        store: Store | None,
    ) -> None:
        self.ledger = Ledger(board)
        self.fleet = Fleet(store, board, self.ledger)
        self.work = Work(settings, cluster, numbers, self.ledger, self.fleet)
        self.uses = self.work.uses
        self.room = Room(settings, self.ledger, self.fleet, self.work, self._evict)
        self._settings = settings
        self._board = board
        self._metrics = metrics
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def keep_only(self, replicas: dict[str, PolledReplica], names: Set[str]) -> None:
        """Forgets the replicas and models that have gone."""
        self.ledger.forget_replicas(but=replicas)
        self.work.activity.keep_only(replicas.values())
        self.uses.keep_only(names)
        self.fleet.peers.keep_only(names)
        self.room.keep_only(replicas)

    async def stage(self, replica: PolledReplica, name: str) -> Stage | None:
        """Also reads the words, since another gateway's word may be the cause of that stage."""
        index = await control.read_index(replica)
        await self.fleet.catch_up()
        return index.get(name)

    async def load(
        self, name: str, replicas: list[PolledReplica], why: Why, patient: Callable[[], bool]
    ) -> GatewayError | None:
        """Loads the model on one of the replicas, and returns the error if that fails there.

        Raises if there is no room on any. It waits for room while `patient` is true.
        """
        await self._learn_steps(name)
        async with self.room.reserved(name, replicas, why, patient) as replica:
            overlap = self._settings.current.loading.max_overlap
            overlaps = await self.room.wait_for_unloads(replica, name, overlap)
            error = await self.load_now(replica, name, why)
            if error and overlaps and messages.OUT_OF_MEMORY.search(error.detail):
                await self.room.wait_for_unloads(replica, name, 0)
                error = await self.load_now(replica, name, why)
            # Triton shows an ensemble's steps only once it has loaded them.
            needed, limit = len(self.ledger.current.with_steps([name])), self.room.limit
            if limit and needed > limit:
                await self._evict(replica, name, Why.ROOM)
                await refresh([replica])
                raise never_fits(needed, limit)
        return error

    async def load_now(self, replica: PolledReplica, name: str, why: Why) -> GatewayError | None:
        """For a model that has its place already."""
        began, error = monotonic(), None
        if repository := self._board.get(SUPERVISOR).repository:
            await asyncio.to_thread(compile_models, repository, name)
        try:
            await control.load(replica, name)
        except GatewayError as failure:
            error = failure
        ended = monotonic()
        event = Event("load", name, replica.address, why, ended - began, error)
        record_event(self._metrics, event)
        if not error:
            self.uses[name].touch()
            await refresh([replica])
        with self.ledger.edit() as entries:
            entries.record_load(name, replica.address, error.message if error else "", monotonic())
            if not error:
                entries.steps.pop(name, None)
                self.ledger.note(replica.address, [name], True, ended)
            if steps := steps_of(replica, name):
                entries.steps[name] = sorted(steps)
        return error

    async def unload(
        self, replica: PolledReplica, name: str, why: Why, dependents: bool = False
    ) -> None:
        began, error = monotonic(), None
        steps = steps_of(replica, name) if dependents else ()
        leaving = [name, *ensembles_over(replica, [name]), *steps]
        self.ledger.note(replica.address, leaving, False, began)  # so that nobody misses them
        try:
            await control.unload(replica, name, dependents)
        except GatewayError as failure:
            error = failure
        # A poll may have seen them meanwhile.
        self.ledger.note(replica.address, leaving, False, monotonic())
        event = Event("unload", name, replica.address, why, monotonic() - began, error)
        record_event(self._metrics, event)
        if error:
            raise error
        if why is not Why.HEAL:
            self.uses[name].forget_others()

    async def _learn_steps(self, name: str) -> None:
        """So that an ensemble's first load makes room for them too."""
        repository = self._board.get(SUPERVISOR).repository
        if self.room.limit and repository:
            steps = sorted(await asyncio.to_thread(read_steps, repository, name))
            if steps and steps != self.ledger.current.steps.get(name):
                with self.ledger.edit() as entries:
                    entries.steps[name] = steps

    async def _evict(self, replica: PolledReplica, name: str, why: Why) -> None:
        """No gateway is to bring it back."""
        wanted = self.ledger.current.wanted.get(name)
        if wanted or (wanted is None and self.work.is_required(name)):
            self.fleet.words.say(name, None)
            await self.fleet.catch_up()
        await self.unload(replica, name, why)


async def let_workers_see(hub: Hub, replicas: list[PolledReplica]) -> None:
    """Returns once every worker knows what these replicas have loaded now."""
    await refresh(replicas, SILENT_AFTER)
    await hub.sync()
