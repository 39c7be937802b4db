"""Keeps each replica within `loading.max_models`, and unloads what is idle.

Under the room lock it reads Triton's index, unloads what must leave, and reserves a place in the
ledger. The peers say what they are doing before anything is unloaded.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from time import monotonic
from typing import NamedTuple

from gateway.config.live import LiveSettings
from gateway.errors import NotFound, Overloaded, Unavailable
from gateway.loading import eviction
from gateway.loading.events import Why
from gateway.loading.eviction import Loaded
from gateway.loading.fleet import Fleet
from gateway.loading.ledger import Ledger
from gateway.loading.work import Work
from gateway.tensors.model import model_key
from gateway.triton import control
from gateway.triton.catalog import Counters
from gateway.triton.control import Index, Stage
from gateway.triton.poller import PolledReplica

_ASK_EVERY = 0.03  # while waiting for room
_ASKING_SHARE = 5  # the pause is this many times as long as a slow index took
UNLOAD_IS_STUCK_AFTER = 15.0  # a hung model never finishes its unload
_TURN = 1.0  # how long a load that needs more than any free place may hold up the others
# Other models and clients cannot have a model loaded again, so their use weighs more.
_IDLES_LATER = 2.0  # so that a model outlasts the one that calls it
_MAKES_ROOM_LATER = 30.0  # even if that one has to wait for its own load
_SPARES_SHARED = 5.0  # how long a load waits for another place, before it takes such a model's


class _Contents(NamedTuple):
    replica: PolledReplica
    ready: list[str]
    coming: set[str]


class _Plan(NamedTuple):
    replica: PolledReplica
    leaving: list[Loaded]
    hasty: bool = False  # a better one may come soon


class Room:
    def __init__(
        self,
        settings: LiveSettings,
        ledger: Ledger,
        fleet: Fleet,
        work: Work,
        evict: Callable[[PolledReplica, str, Why], Awaitable[None]],
    ) -> None:
        self._settings, self._ledger, self._fleet, self._work = settings, ledger, fleet, work
        self._evict = evict
        self._lock = asyncio.Lock()
        self._unloading_since: dict[str, dict[str, float]] = {}  # by replica and model

    @property
    def limit(self) -> int | None:
        loading = self._settings.current.loading
        return loading.max_models if loading.on_demand else None

    def keep_only(self, addresses: Collection[str]) -> None:
        self._unloading_since = {a: u for a, u in self._unloading_since.items() if a in addresses}

    @contextlib.asynccontextmanager
    async def reserved(
        self, name: str, replicas: list[PolledReplica], why: Why, patient: Callable[[], bool]
    ) -> AsyncIterator[PolledReplica]:
        """A place on one of the replicas. It waits for one while `patient` is true."""
        with contextlib.ExitStack() as stack:
            replica, spares_until = None, monotonic() + _SPARES_SHARED
            while replica is None:
                async with self._lock:
                    replica = await self._take_turn(
                        name, replicas, why, patient, spares_until, stack
                    )
            yield replica

    def has_surplus(self, replica: PolledReplica) -> bool:
        """Judged from the last poll, so that Triton is asked only when there is something to do."""
        if not (self.limit or self._settings.current.loading.idle_ms):
            return False
        return bool(self._surplus(_Contents(replica, list(replica.catalog.models), set())))

    async def tidy(self, replica: PolledReplica) -> None:
        """Unloads what is idle, or over the limit."""
        async with self._lock, self._fleet.room_lock():
            contents = await self._read(replica)
            await self._hear_peers()
            for each, idle in self._surplus(contents):
                await self._evict(replica, each.name, Why.IDLE if idle else Why.ROOM)
        replica.recheck()

    async def wait_for_unloads(self, replica: PolledReplica, name: str, overlap: int) -> bool:
        """A model keeps its memory until its unload ends. Returns whether some still do."""
        while limit := self.limit:
            began, loading = monotonic(), self._being_loaded(replica)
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

    async def _take_turn(
        self,
        name: str,
        replicas: list[PolledReplica],
        why: Why,
        patient: Callable[[], bool],
        spares_until: float,
        stack: contextlib.ExitStack,
    ) -> PolledReplica | None:
        """None if its turn is over. The loads behind it may fit where it does not."""
        turn_ends = monotonic() + _TURN
        while True:
            own, took = self._ledger.current.with_steps([name]), 0.0
            async with self._fleet.room_lock():
                if limit := self.limit:
                    began, found = monotonic(), await self._read_all(replicas)
                    took, plan = monotonic() - began, await self._plan(own, found, limit)
                else:
                    plan = _Plan(min(replicas, key=lambda each: self._rank(each, name)), [])
                if plan and (not plan.hasty or monotonic() > spares_until):
                    for each in plan.leaving:
                        await self._evict(plan.replica, each.name, Why.ROOM)
                    stack.enter_context(self._ledger.reservation(plan.replica.address, name))
                    return plan.replica
            if not (plan or patient()):
                raise Overloaded(
                    f"each of the {limit} loaded models has work or is kept "
                    "(loading.max_models); retry later",
                    reason="queue_time",
                )
            # An ensemble needs several places, and an admin's load one on a certain replica.
            if (len(own) > 1 or why is not Why.REQUEST) and monotonic() > turn_ends:
                return None
            await asyncio.sleep(max(_ASK_EVERY, _ASKING_SHARE * took))

    async def _plan(self, own: set[str], found: list[_Contents], limit: int) -> _Plan | None:
        """None if there is no room now. Raises if waiting would not help."""
        if (plan := self._cheapest(own, found, limit, cautious=False)) and not plan.leaving:
            return plan
        await self._hear_peers()
        if plan := self._cheapest(own, found, limit, cautious=self._fleet.away):
            return plan
        if self._fleet.away and self._cheapest(own, found, limit, cautious=False):
            raise Unavailable(
                "the store is away, so no model may leave that another gateway could be using "
                "(loading.max_models); retry later"
            )
        if not any(eviction.can_ever_fit(self._loaded(each, 0), own, limit) for each in found):
            raise never_fits(len(own), limit)
        return None

    def _cheapest(
        self, own: set[str], found: list[_Contents], limit: int, cautious: bool
    ) -> _Plan | None:
        plans, everywhere = [], []
        for replica, ready, coming in found:
            if own <= coming.union(ready):
                return _Plan(replica, [])
            loaded = self._work.loaded(replica, ready, _MAKES_ROOM_LATER, cautious)
            everywhere += loaded
            everywhere += [
                Loaded(each, 0, busy=True, kept=self._work.is_kept(each)) for each in coming - own
            ]
            if (leaving := eviction.make_room(loaded, own | coming, limit)) is not None:
                cost = max((each.used_at for each in leaving), default=0.0)
                plans.append(((cost, len(loaded) + len(own | coming)), _Plan(replica, leaving)))
        if not plans:
            return None
        plan = min(plans, key=lambda each: each[0])[1]
        return plan._replace(hasty=eviction.is_hasty(plan.leaving, everywhere, own))

    def _surplus(self, contents: _Contents) -> list[tuple[Loaded, bool]]:
        idle_ms = self._settings.current.loading.idle_ms
        idle_before = monotonic() - idle_ms / 1000 if idle_ms else 0.0
        loaded = self._loaded(contents, _IDLES_LATER)
        return list(eviction.surplus(loaded, contents.coming, self.limit, idle_before))

    def _loaded(self, contents: _Contents, later: float) -> list[Loaded]:
        return self._work.loaded(contents.replica, contents.ready, later, self._fleet.away)

    async def _hear_peers(self) -> None:
        await self._fleet.hear_peers()
        self._work.find_others()

    async def _read(self, replica: PolledReplica) -> _Contents:
        # The loads come first, so that one that ends meanwhile is in the index.
        loading = self._being_loaded(replica)
        index, began = await control.read_index(replica), monotonic()
        with contextlib.suppress(Unavailable, NotFound):  # the last poll will have to do
            found = (await replica.all_statistics(lambda _: True)).model_stats
            counters = {model_key(each.name, each.version): Counters.of(each) for each in found}
            self._work.activity.add(replica, counters, began)
        ready = [name for name, stage in index.items() if stage is Stage.READY]
        return _Contents(replica, ready, self._coming(index, loading))

    async def _read_all(self, replicas: list[PolledReplica]) -> list[_Contents]:
        """Of those that answer. Raises if none does."""
        found = await asyncio.gather(*map(self._read, replicas), return_exceptions=True)
        if all(isinstance(each, BaseException) for each in found):
            raise next(each for each in found if isinstance(each, BaseException))
        return [each for each in found if isinstance(each, _Contents)]

    def _rank(self, replica: PolledReplica, name: str) -> tuple[bool, int]:
        """Where a peer is loading the model already, or else the emptiest."""
        loading = self._being_loaded(replica)
        return name not in loading, len(replica.catalog.models) + len(loading)

    def _being_loaded(self, replica: PolledReplica) -> list[str]:
        theirs = [] if self._fleet.away else self._fleet.peers.being_loaded(replica.address)
        return theirs + self._ledger.current.being_loaded(replica.address)

    def _coming(self, index: Index, loading: Iterable[str]) -> set[str]:
        by_others = [name for name, stage in index.items() if stage is Stage.LOADING]
        return self._ledger.current.with_steps([*loading, *by_others])


def never_fits(needed: int, limit: int) -> Unavailable:
    why = f"with its steps it is {needed} models" if needed > limit else "kept models fill the room"
    return Unavailable(f"{why}, and loading.max_models is {limit}; raise that")
