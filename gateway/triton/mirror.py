"""A worker's replicas. It has its own connections to them, and the rest comes from the board."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from time import monotonic
from typing import TypeVar

from gateway.config.live import LiveSettings
from gateway.errors import Unavailable
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Changed
from gateway.runtime.link import CATCH_UP, Link
from gateway.triton.cluster import REFRESH_TIMEOUT, Cluster
from gateway.triton.config_checks import ConfigChecks
from gateway.triton.published import (
    CHECK_CONFIG,
    COUNTED_AT,
    COUNTERS,
    MODELS,
    RECHECK,
    REFRESH,
    REPLICAS,
    UNRESOLVED,
    Place,
    ReplicaState,
)
from gateway.triton.replica import Replica
from gateway.triton.restrictions import Protocol

V = TypeVar("V")

_CONNECTS_WITHIN, _LOOK_EVERY = 1.0, 0.02
_STAYS_DOWN = 0.1  # so that the coordinator's next poll can agree
_KEEP_ALIVE_EVERY = 15.0  # on one channel after another; a firewall may drop a silent connection
_DRAIN_EVERY = 1.0


class MirroredReplica(Replica):
    """It is up if the coordinator says so, and this worker has a connection."""

    def __init__(
        self,
        address: str,
        state: ReplicaState,
        settings: LiveSettings,
        link: Link,
        on_change: Callable[["MirroredReplica"], None],
    ) -> None:
        super().__init__(address, state.target, settings.current.channels, settings)
        self.state = state._replace(epoch=0)
        self.config_checks = ConfigChecks(
            partial(MirroredReplica._check_config, self._weak), monotonic
        )
        self._link, self._on_change = link, on_change
        self._connecting: asyncio.Task[None] | None = None
        self._refreshing = asyncio.Lock()
        self._refreshed_at = 0.0

    async def refresh(self) -> None:
        """Callers that come together share one call."""
        asked = monotonic()
        async with self._refreshing:
            if self._refreshed_at < asked:
                began = monotonic()
                self.statistics.expire_names()
                await self._link.ask(REFRESH, self.address)
                self._refreshed_at = began

    def recheck(self) -> None:
        self._link.tell(RECHECK, self.address, False)

    def mark_down(self, problem: str) -> None:
        if self.up:
            self.up, self.problem = False, problem
            self._link.tell(RECHECK, self.address, True)
            self._connect(after=_STAYS_DOWN)
            self._on_change(self)

    def follow(self, state: ReplicaState) -> None:
        restarted, self.state = state.epoch != self.state.epoch, state
        self.frozen_since, self.control_is_late = state.frozen_since, state.control_is_late
        self.restrictions = {Protocol(name): each for name, each in state.restrictions.items()}
        self.ambiguous = state.ambiguous
        if restarted or not state.up:
            self.up, self.problem = False, state.problem or "not connected yet"
        if state.up and not self.up and not self._come_up():
            if restarted:
                self._background.start(self.channels.skip_backoff())
            self._connect(after=_LOOK_EVERY)

    async def connected(self) -> None:
        """The coordinator may have connected a moment sooner than this worker."""
        if self._connecting and not self.up:
            await asyncio.wait([self._connecting], timeout=_CONNECTS_WITHIN)

    def keep_alive(self) -> None:
        self._background.start(self.accepts_inference())

    async def close(self) -> None:
        await self.config_checks.close()
        await super().close()

    def _come_up(self) -> bool:
        if self.channels.next_for_control().ready:
            if self.epoch:  # a connection to a machine that has vanished still looks ready
                for _ in range(self._settings.current.channels):
                    self.keep_alive()
            self.up, self.problem, self.epoch = True, "", self.epoch + 1
            self.statistics.forget()
        return self.up

    def _connect(self, after: float) -> None:
        async def connect() -> None:
            began = monotonic()
            await asyncio.sleep(after)
            while self.state.up and not self.up:
                if self._come_up():
                    self._on_change(self)
                else:
                    soon = monotonic() < began + _CONNECTS_WITHIN
                    await asyncio.sleep(_LOOK_EVERY if soon else _STAYS_DOWN)

        if not self._connecting or self._connecting.done():
            self._connecting = self._background.start(connect())

    async def _check_config(self, name: str) -> None:
        with contextlib.suppress(Unavailable):
            await self._link.ask(CHECK_CONFIG, self.address, name)


class MirroredCluster(Cluster[MirroredReplica]):
    def __init__(self, settings: LiveSettings, link: Link) -> None:
        super().__init__()
        # Is told where models have come, gone or changed, and which replicas have new counters.
        self.on_change: Callable[[Collection[Place], list[MirroredReplica]], None]
        self.in_use: Callable[[Replica], bool] = lambda _: False
        self.serves_since: float | None = None  # some replica is up, and has or may load models
        self._settings, self._link, self._board = settings, link, link.board
        self._draining: list[MirroredReplica] = []
        self._untold: set[Place] = set()
        self._background = BackgroundTasks()

    def start(self) -> None:
        tables = REPLICAS, MODELS, COUNTERS, COUNTED_AT, UNRESOLVED
        self._board.watch("replicas", self._follow, *tables)
        self._background.repeat("keep-alive", _KEEP_ALIVE_EVERY, self._keep_alive)

    async def close(self) -> None:
        await self._background.close()
        for replica in (*self.replicas.values(), *self._draining):
            await replica.close()

    async def _poll_again(self, replicas: list[MirroredReplica]) -> None:
        """A silent coordinator is waited for, or a model that has just come would get a 404."""
        await self._link.ask(CATCH_UP)
        await super()._poll_again(replicas)

    async def check_config(self, name: str, seconds_left: float) -> None:
        """Brings the model's config up to date, as far as time and the rate limit allow."""
        asked = [replica for replica in self.holders(name) if not replica.control_is_late]
        if checks := [check for each in asked if (check := each.config_checks.start(name))]:
            await asyncio.wait(checks, timeout=min(seconds_left / 2, REFRESH_TIMEOUT))

    def _follow(self, changed: Changed) -> None:
        board, places = self._board, self._untold
        self.unresolved = board.get(UNRESOLVED)
        states = board[REPLICAS]
        for address in [each for each in states if each in changed[REPLICAS]]:
            if not (replica := self.replicas.get(address)):
                replica = self.replicas[address] = MirroredReplica(
                    address, states[address], self._settings, self._link, self._went_up_or_down
                )
            before = replica.up, replica.epoch
            replica.follow(states[address])
            if (replica.up, replica.epoch) != before:
                places.update(_places(replica))
        for address in changed[REPLICAS] - states.keys():
            if left := self.replicas.pop(address, None):
                places.update(_places(left))
                self._draining.append(left)
                self._background.start(self._drain(left))
        for address, models in _by_replica(changed[MODELS], board[MODELS]).items():
            if replica := self.replicas.get(address):
                replica.catalog.change_models(models)
        places |= changed[MODELS]
        counters = _by_replica(changed[COUNTERS], board[COUNTERS])
        polled = [self.replicas[each] for each in changed[COUNTED_AT] if each in self.replicas]
        for replica in polled:
            address = replica.address
            replica.catalog.change_counters(counters[address], board[COUNTED_AT][address])
        self._tell(places, polled)
        self._untold = set()

    def _went_up_or_down(self, replica: MirroredReplica) -> None:
        self._tell(_places(replica), [])

    def _tell(self, places: Collection[Place], polled: list[MirroredReplica]) -> None:
        # A Triton that is stopping still answers for a while, and lists no model.
        on_demand = self._settings.current.loading.on_demand
        serves = any(on_demand or each.catalog.by_key for each in self.live())
        self.serves_since = (self.serves_since or monotonic()) if serves else None
        self.on_change(places, polled)

    def _keep_alive(self) -> None:
        for replica in self.live():
            replica.keep_alive()

    async def _drain(self, replica: MirroredReplica) -> None:
        """Nobody polls a replica that has left. Its calls may end for as long as it answers."""
        while replica.up and self.in_use(replica) and await replica.accepts_inference():
            await asyncio.sleep(_DRAIN_EVERY)
        self._draining.remove(replica)
        await replica.close()


def _places(replica: Replica) -> list[Place]:
    return [(replica.address, key) for key in replica.catalog.by_key]


def _by_replica(
    places: Iterable[Place], table: Mapping[Place, V]
) -> dict[str, dict[str, V | None]]:
    found: dict[str, dict[str, V | None]] = defaultdict(dict)
    for place in places:
        found[place[0]][place[1]] = table.get(place)
    return found
