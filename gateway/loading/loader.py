"""Loads or unloads one model on one replica, and keeps the replica within `loading.max_models`.

A load first takes the model's lock, so that it is made only once. It then takes the room lock,
under which it reads Triton's index, unloads what must leave, and reserves its place in the ledger.
The load itself runs outside the room lock, beside other models' loads.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Set
from time import monotonic
from weakref import WeakValueDictionary

from gateway.config.live import LiveSettings
from gateway.errors import GatewayError, NotFound, Overloaded, Unavailable
from gateway.loading import eviction
from gateway.loading.activity import Activity
from gateway.loading.events import Event, Why, record_event
from gateway.loading.eviction import Loaded
from gateway.loading.ledger import Ledger
from gateway.loading.use import Uses
from gateway.routing.aliases import by_weight
from gateway.routing.sequence_table import open_sequences
from gateway.runtime.board import Board
from gateway.runtime.bytecode import compile_models
from gateway.runtime.hub import Hub
from gateway.runtime.link import SILENT_AFTER
from gateway.runtime.setup import SUPERVISOR
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import model_key
from gateway.triton import control, messages
from gateway.triton.catalog import Counters
from gateway.triton.control import Index, Stage
from gateway.triton.ensemble_files import read_steps
from gateway.triton.poller import PolledReplica
from gateway.triton.replica import refresh

_ASK_EVERY = 0.03  # while waiting for room
_ASKING_SHARE = 5  # the pause is this many times as long as a slow index took
UNLOAD_IS_STUCK_AFTER = 15.0  # a hung model never finishes its unload
_TURN = 1.0  # how long a load that needs more than any free place may hold up the others
# Other models and clients cannot have a model loaded again, so their use weighs more.
_STEADY_USE = 0.5  # this recent a call is work; another gateway's probes leave longer gaps
_IDLES_LATER = 2.0  # so that a model outlasts the one that calls it
_MAKES_ROOM_LATER = 30.0  # even if that one has to wait for its own load


class Loader:
    def __init__(
        self, settings: LiveSettings, board: Board, numbers: SharedNumbers, metrics: Metrics
    ) -> None:
        self.ledger = Ledger(board)
        self.uses = Uses(numbers)
        self.activity = Activity(numbers, self.uses)
        self._sequences = open_sequences(numbers)
        self._settings = settings
        self._board = board
        self._metrics = metrics
        self._room = asyncio.Lock()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._unloading_since: dict[str, dict[str, float]] = {}  # by replica and model

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def keep_only(self, replicas: dict[str, PolledReplica], names: Set[str]) -> None:
        """Forgets the replicas and models that have gone."""
        self.ledger.forget_replicas(but=replicas)
        self.activity.keep_only(replicas.values())
        self.uses.keep_only(names)
        self._unloading_since = {a: u for a, u in self._unloading_since.items() if a in replicas}

    @property
    def limit(self) -> int | None:
        loading = self._settings.current.loading
        return loading.max_models if loading.on_demand else None

    async def load(
        self, name: str, replicas: list[PolledReplica], why: Why, patient: Callable[[], bool]
    ) -> GatewayError | None:
        """Loads the model on one of the replicas, and returns the error if that fails there.

        Raises if there is no room on any. It waits for room while `patient` is true.
        """
        await self._learn_steps(name)
        with contextlib.ExitStack() as stack:
            replica = None
            while replica is None:
                async with self._room:
                    if replica := await self._make_room(name, replicas, why, patient):
                        stack.enter_context(self.ledger.reservation(replica.address, name))
            overlap = self._settings.current.loading.max_overlap
            overlaps = await self._wait_for_unloads(replica, name, overlap)
            error = await self.load_now(replica, name, why)
            if error and overlaps and messages.OUT_OF_MEMORY.search(error.detail):
                await self._wait_for_unloads(replica, name, 0)
                error = await self.load_now(replica, name, why)
            # Triton shows an ensemble's steps only once it has loaded them.
            needed, limit = len(self.ledger.current.with_steps([name])), self.limit
            if limit and needed > limit:
                await self._evict(replica, name, Why.ROOM)
                await refresh([replica])
                raise _never_fits(needed, limit)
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

    def has_surplus(self, replica: PolledReplica) -> bool:
        """Judged from the last poll, so that Triton is asked only when there is something to do."""
        if not (self.limit or self._settings.current.loading.idle_ms):
            return False
        return bool(self._surplus(replica, dict.fromkeys(replica.catalog.models, Stage.READY), []))

    async def tidy(self, replica: PolledReplica) -> None:
        """Unloads what is idle, or over the limit."""
        async with self._room:
            loading = self.ledger.current.being_loaded(replica.address)
            for each, idle in self._surplus(replica, await self._read(replica), loading):
                await self._evict(replica, each.name, Why.IDLE if idle else Why.ROOM)
        replica.recheck()

    def _surplus(
        self, replica: PolledReplica, index: Index, loading: list[str]
    ) -> list[tuple[Loaded, bool]]:
        idle_ms = self._settings.current.loading.idle_ms
        idle_before = monotonic() - idle_ms / 1000 if idle_ms else 0.0
        loaded, coming = self._loaded(replica, index, _IDLES_LATER), self._coming(index, loading)
        return list(eviction.surplus(loaded, coming, self.limit, idle_before))

    async def _learn_steps(self, name: str) -> None:
        """So that an ensemble's first load makes room for them too."""
        repository = self._board.get(SUPERVISOR).repository
        if self.limit and repository:
            steps = sorted(await asyncio.to_thread(read_steps, repository, name))
            if steps and steps != self.ledger.current.steps.get(name):
                with self.ledger.edit() as entries:
                    entries.steps[name] = steps

    async def _make_room(
        self, name: str, replicas: list[PolledReplica], why: Why, patient: Callable[[], bool]
    ) -> PolledReplica | None:
        """None if its turn is over. The loads behind it may fit where it does not."""
        turn_ends = monotonic() + _TURN
        while True:
            began, plans, may_fit = monotonic(), [], False
            if not (limit := self.limit):
                return min(replicas, key=self._occupancy)
            # The ledger is read first, so that a load that ends meanwhile is in the index.
            loading = {each: self.ledger.current.being_loaded(each.address) for each in replicas}
            own = self.ledger.current.with_steps([name])
            for replica, index in await self._read_all(replicas):
                loaded = self._loaded(replica, index, _MAKES_ROOM_LATER)
                coming = own | self._coming(index, loading[replica])
                may_fit |= eviction.can_ever_fit(loaded, own, limit)
                leaving = [] if _has(index, own) else eviction.make_room(loaded, coming, limit)
                if leaving is not None:
                    cost = max((each.used_at for each in leaving), default=0.0)
                    plans.append(((cost, len(loaded) + len(coming)), replica, leaving))
            if plans:
                _, replica, leaving = min(plans, key=lambda plan: plan[0])
                for each in leaving:
                    await self._evict(replica, each.name, Why.ROOM)
                return replica
            if not may_fit:
                raise _never_fits(len(own), limit)
            if not patient():
                raise Overloaded(
                    f"each of the {limit} loaded models has work or is kept "
                    "(loading.max_models); retry later",
                    reason="queue_time",
                )
            # An ensemble needs several places, and an admin's load one on a certain replica.
            if (len(own) > 1 or why is not Why.REQUEST) and monotonic() > turn_ends:
                return None
            await asyncio.sleep(max(_ASK_EVERY, _ASKING_SHARE * (monotonic() - began)))

    async def _read(self, replica: PolledReplica) -> Index:
        """Also brings each model's last use up to date."""
        index, began = await control.read_index(replica), monotonic()
        with contextlib.suppress(Unavailable, NotFound):  # the last poll will have to do
            found = (await replica.all_statistics(lambda _: True)).model_stats
            counters = {model_key(each.name, each.version): Counters.of(each) for each in found}
            self.activity.read(replica, counters, began)
        return index

    async def _read_all(self, replicas: list[PolledReplica]) -> list[tuple[PolledReplica, Index]]:
        """Of those that answer. Raises if none does."""
        found = await asyncio.gather(*map(self._read, replicas), return_exceptions=True)
        if all(isinstance(each, BaseException) for each in found):
            raise next(each for each in found if isinstance(each, BaseException))
        return [
            (r, each) for r, each in zip(replicas, found, strict=True) if isinstance(each, dict)
        ]

    def _occupancy(self, replica: PolledReplica) -> int:
        return len(replica.catalog.models) + len(self.ledger.current.being_loaded(replica.address))

    def _coming(self, index: Index, loading: Iterable[str]) -> set[str]:
        by_others = [name for name, stage in index.items() if stage is Stage.LOADING]
        return self.ledger.current.with_steps([*loading, *by_others])

    def _loaded(self, replica: PolledReplica, index: Index, later: float) -> list[Loaded]:
        """Others' use counts as if it had been `later` by so many seconds."""
        found, steps, now = [], self.ledger.current.steps, monotonic()
        names = [name for name, stage in index.items() if stage is Stage.READY]
        models = {name: replica.model(name) for name in names}
        may_be_stateful = (name for name, each in models.items() if not each or each.sequence_slots)
        in_sequence = self._sequences.with_open_sequences(may_be_stateful)
        for name, model in models.items():
            if not (use := self.uses[name]).used_at:
                use.touch()  # it may be a step of an ensemble that is still loading
            own_steps = steps_of(replica, name).union(steps.get(name, ()))
            used_at, busy = use.used_at, use.has_requests or name in in_sequence
            if use.others_at:  # the statistics do not show whether their sequences have ended
                busy |= now < use.others_at + max(model.sequence_idle if model else 0, _STEADY_USE)
                used_at = max(used_at, use.others_at + later)
            found.append(Loaded(name, used_at, busy, self.is_kept(name), own_steps))
        return found

    def is_kept(self, name: str) -> bool:
        """`keep_loaded` on an alias keeps its targets."""
        settings = self._settings.current
        aliases = [a for a in settings.aliases if settings.for_model(a).keep_loaded]
        targets = (each.model for alias in aliases for each in by_weight(settings.aliases, alias))
        return settings.for_model(name).keep_loaded or name in targets

    async def _evict(self, replica: PolledReplica, name: str, why: Why) -> None:
        if self.ledger.current.wanted.get(name):
            with self.ledger.edit() as entries:
                entries.wanted.pop(name, None)
        await self.unload(replica, name, why)

    async def _wait_for_unloads(self, replica: PolledReplica, name: str, overlap: int) -> bool:
        """A model keeps its memory until its unload ends. Returns whether some still do."""
        while limit := self.limit:
            began, loading = monotonic(), self.ledger.current.being_loaded(replica.address)
            index = await control.read_index(replica)
            last = self._unloading_since.get(replica.address, {})
            since = self._unloading_since[replica.address] = {
                each: last.get(each, began) for each, at in index.items() if at is Stage.UNLOADING
            }
            unloading = {each for each, at in since.items() if began - at < UNLOAD_IS_STUCK_AFTER}
            held = self._coming(index, loading[: loading.index(name) + 1])
            held.update(each for each, stage in index.items() if stage is Stage.READY)
            if not unloading or len(held) + len(unloading) <= limit + overlap:
                return bool(unloading)
            await asyncio.sleep(max(_ASK_EVERY, _ASKING_SHARE * (monotonic() - began)))
        return False


async def let_workers_see(hub: Hub, replicas: list[PolledReplica]) -> None:
    """Returns once every worker knows what these replicas have loaded now."""
    await refresh(replicas, SILENT_AFTER)
    await hub.sync()


def steps_of(replica: PolledReplica, name: str) -> set[str]:
    versions = replica.catalog.models.get(name, {}).values()
    return {step for model in versions for step in model.names} - {name}


def ensembles_over(replica: PolledReplica, names: Collection[str]) -> list[str]:
    """The loaded ensembles that need one of these models. Triton unloads them with it."""
    return [each for each in replica.catalog.models if steps_of(replica, each).intersection(names)]


def _has(index: Index, names: Iterable[str]) -> bool:
    return all(index.get(name, Stage.NOT_LOADED) >= Stage.LOADING for name in names)


def _never_fits(needed: int, limit: int) -> Unavailable:
    why = f"with its steps it is {needed} models" if needed > limit else "kept models fill the room"
    return Unavailable(f"{why}, and loading.max_models is {limit}; raise that")
