"""The coordinator's side of health: it feeds the evaluator, and carries out what that decides."""

import asyncio
import contextlib
import copy
from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import Protocol

from gateway.config.live import LiveSettings
from gateway.health.changes import publish
from gateway.health.evaluator import Circumstances, HealthEvaluator
from gateway.health.healing import ReloadOrder
from gateway.health.probe_order import ProbeOrder
from gateway.health.probe_sender import ProbeSender
from gateway.health.published import HEALTH, HISTORIES, PROBE_NOW
from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import State
from gateway.health.worker_news import ASKING, LOADS, NEWS, QUEUED, WorkerNews
from gateway.routing.observations import Observations
from gateway.runtime.background import BackgroundTasks, until_next_tick
from gateway.runtime.hub import Hub, Member
from gateway.runtime.setup import SUPERVISOR
from gateway.triton.discovery import PolledCluster
from gateway.triton.published import Place

_TICK, _SLOW_TICK = 0.1, 0.5


class ModelControl(Protocol):
    may_be_absent: frozenset[str]
    missing: dict[str, list[str]]

    def rests(self, name: str) -> bool: ...

    async def reload(self, address: str, name: str, spared: set[str]) -> bool: ...


class HealthKeeper:
    def __init__(self, settings: LiveSettings, hub: Hub, cluster: PolledCluster) -> None:
        self.snapshot = HealthSnapshot(histories=copy.deepcopy(dict(hub.board[HISTORIES])))
        self.snapshot.follow(hub.board, hub.board[HEALTH])
        self.control: ModelControl | None = None
        self._settings, self._hub, self._cluster = settings, hub, cluster
        self._evaluator = HealthEvaluator(settings, self.snapshot)
        self._sender = ProbeSender(hub)
        self._news: dict[Member, WorkerNews] = {}  # the latest, with all of its observations
        self._wake, self._stepped = asyncio.Event(), asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._background = BackgroundTasks()
        hub.board.put_all(LOADS, {})
        hub.board.put_all(QUEUED, {})
        hub.board.put_all(ASKING, {})
        hub.handlers.add(PROBE_NOW, self._probe_now)
        hub.on_join.append(lambda who, handlers: handlers.add(NEWS, partial(self._take_news, who)))
        hub.on_absence.append(self._do_without)

    def start(self) -> None:
        self._background.repeat("health", _SLOW_TICK, self._step, self._wake)

    def step_soon(self, at_once: bool) -> None:
        self._evaluator.due_at = 0.0
        if at_once:
            self._wake.set()
        self._plan_step()

    def _plan_step(self) -> None:
        """Steps fall on ticks, so that one serves all the news since the last."""
        slow_tick = monotonic() + until_next_tick(_SLOW_TICK)
        if not self._timer and self._evaluator.due_at < slow_tick - _TICK:
            self._timer = asyncio.get_running_loop().call_later(
                until_next_tick(_TICK), self._wake.set
            )

    def _take_news(self, worker: Member, news: WorkerNews) -> None:
        before = self._news.get(worker)
        if worker.silent:  # it has just resumed, and has yet to read its answers
            _forget_waits(news)
        seen = before.observations if before else {}
        seen |= news.observations
        self._news[worker], worker.serves = news._replace(observations=seen), True
        self._merge(news.observations)
        for place in [place for place, each in news.observations.items() if each is None]:
            del seen[place]
        for address, at in news.answered_at.items():
            if replica := self._cluster.replicas.get(address):
                replica.answered_at = max(replica.answered_at, at)
        self._cluster.note_use(news.used)
        self._hub.board.put(LOADS, worker.pid, (len(self._news) > 1 and news.loads) or None)
        self._hub.board.put(QUEUED, worker.pid, news.queued or None, urgent=False)
        self._hub.board.put(ASKING, worker.pid, news.asks_for_triton or None)
        if not before:
            self._hub.publish_workers()
        if not before or before.problem != news.problem:
            self.step_soon(at_once=True)

    def _do_without(self, worker: Member) -> None:
        """A frozen worker's calls may have ended long ago, so they show no hang."""
        if not (news := self._news.get(worker)):
            return
        if worker not in self._hub.members:
            del self._news[worker]
        _forget_waits(news)
        self._merge(news.observations)
        self._hub.board.put(LOADS, worker.pid, None)
        self._hub.board.put(QUEUED, worker.pid, None)
        self._hub.board.put(ASKING, worker.pid, None)
        self.step_soon(at_once=True)

    def _merge(self, places: Iterable[Place]) -> None:
        for place in places:
            found = [seen for news in self._news.values() if (seen := news.observations.get(place))]
            merged = Observations()
            for seen in found:
                merged.add(seen)
            self._evaluator.observe(place, merged if found else None)
        self._plan_step()

    def _step(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if (now := monotonic()) >= self._evaluator.due_at:
            self._evaluate(now)
        self._plan_step()

    def _evaluate(self, now: float) -> None:
        evaluator = self._evaluator
        self._send(evaluator.step(self._cluster.replicas.values(), self._circumstances(), now))
        for reload in evaluator.take_reloads():
            self._background.start(self._reload(reload))
        publish(self._hub.board, self.snapshot, evaluator.changed, evaluator.observations)
        evaluator.changed = set()
        self._stepped.set()
        self._stepped = asyncio.Event()

    def _circumstances(self) -> Circumstances:
        settings, news = self._settings.current, [self._news[each] for each in self._hub.workers()]
        around = Circumstances(can_probe=bool(news), unresolved=self._cluster.unresolved)
        around.shm = settings.shm.mode == "required" or any(each.uses_shm for each in news)
        around.problem = next((each.problem for each in news if each.problem), "")
        if control := self.control:
            supervisor = self._hub.board.get(SUPERVISOR)
            around.may_reload = settings.loading.on_demand or supervisor.model_control
            around.missing, around.rests = control.missing, control.rests
            around.may_be_absent = control.may_be_absent.difference(control.missing)
        return around

    def _send(self, orders: list[ProbeOrder]) -> None:
        async def probe(order: ProbeOrder) -> None:
            result = await self._sender.send(order)
            self._send(self._evaluator.probe_ended(order, result, monotonic()))
            self._plan_step()

        for order in orders:
            self._background.start(probe(order))

    async def _reload(self, order: ReloadOrder) -> None:
        (address, name, spared, healing), succeeded = order, False
        try:
            if self.control:
                succeeded = await self.control.reload(address, name, spared)
        finally:
            healing.end(name, succeeded, monotonic())

    async def _probe_now(self, name: str, timeout: float) -> set[Place]:
        """A step is probed through its ensembles."""
        asked_at, board = monotonic(), self._hub.board
        self._evaluator.ask(name, asked_at)

        def pending(place: Place) -> bool:
            if not (health := board[HEALTH].get(place)):
                return False
            if health.state == State.ABSENT:
                return not health.replica_is_down
            return bool(health.probes.sample) and not health.down and health.probes.began < asked_at

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._hub.sync(patience=_TICK)  # for their latest counts of requests
                self.step_soon(at_once=False)
                await self._stepped.wait()
                for place in self._places_of(name):
                    while pending(place):
                        await self._stepped.wait()
        found = [(place, board[HEALTH][place]) for place in self._places_of(name)]
        return {at for at, each in found if pending(at) or not (each.ready and each.probes.last_ok)}

    def _places_of(self, name: str) -> list[Place]:
        def is_meant(steps: list[str]) -> bool:
            return any(step.rpartition("/")[0] == name for step in steps)

        return [
            place
            for place, health in self._hub.board[HEALTH].items()
            if name in ("", health.name) or is_meant(health.evidence.steps)
        ]


def _forget_waits(news: WorkerNews) -> None:
    for each in filter(None, news.observations.values()):
        each.waiting_since = None
