"""A worker's side of health: it reports what its calls show, and acts on what the board says."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from time import monotonic

from gateway.admission.capacity import Standby
from gateway.admission.controller import AdmissionController, Advice
from gateway.config.live import LiveSettings
from gateway.errors import Unavailable
from gateway.health.advice import only_fails_until, routing_advice
from gateway.health.published import HEALTH, PROBE_NOW, REPLICA_HEALTH, VERDICT
from gateway.health.snapshot import HealthSnapshot
from gateway.health.worker_news import LOADS, NEWS, WorkerNews
from gateway.routing.dispatcher import Dispatcher
from gateway.runtime.board import Changed
from gateway.runtime.link import AWAY_AFTER, CATCH_UP, Link
from gateway.runtime.setup import SUPERVISOR
from gateway.tensors.model import Model
from gateway.triton.mirror import MirroredCluster
from gateway.triton.published import Place
from gateway.triton.shm.registry import ShmRegistry

NO_COORDINATOR = f"the gateway's coordinator has not answered for {AWAY_AFTER:.0f} s"
_CATCHES_UP_WITHIN = 0.25


class HealthView:
    def __init__(
        self,
        settings: LiveSettings,
        link: Link,
        cluster: MirroredCluster,
        admission: AdmissionController,
        dispatcher: Dispatcher,
        shm: ShmRegistry,
    ) -> None:
        self.snapshot = HealthSnapshot()
        self.draining = False
        self.proven: set[str] = set()  # the keys of models that have answered since they came
        self.held: Callable[[], Counter[str]] = Counter  # requests that wait for a Triton
        self.asks_for_triton: Callable[[float], bool] = lambda _: False
        self._only_fails_until: dict[str, float] = {}  # by model key
        self._settings = settings
        self._link, self._board = link, link.board
        self._cluster = cluster
        self._admission = admission
        self._dispatcher = dispatcher
        self._shm = shm
        self._advised_with: object = None
        self._told: tuple[int, object] = 0, None  # which coordinator, and what
        self._told_at = 0.0
        admission.advice = self._advice

    def start(self) -> None:
        self._board.watch("health", self._follow, HEALTH, REPLICA_HEALTH, VERDICT, SUPERVISOR)
        self._board.watch("loads", self._follow_loads, LOADS)

    @property
    def has_coordinator(self) -> bool:
        return not self._link.away

    def why_not_ready(self) -> str:
        if self.draining or self._link.away:
            return "shutting down" if self.draining else NO_COORDINATOR
        return self.snapshot.not_ready or self._own_problem()

    async def why_not_ready_now(self) -> str:
        """Another worker may have heard a moment sooner that the gateway is ready."""
        if self.snapshot.not_ready and self._link.connected:
            with contextlib.suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(_CATCHES_UP_WITHIN):
                    await self._link.ask(CATCH_UP)
        return self.why_not_ready()

    def only_fails(self, key: str) -> bool:
        return key in self._only_fails_until and monotonic() < self._only_fails_until[key]

    async def probe_now(self, name: str, timeout: float) -> set[Place]:
        """Probes the model `name`, or all if it is "". Returns those that did not pass."""
        failing = await self._link.ask(PROBE_NOW, name, timeout)
        return {place for place in failing if place in self._board[HEALTH]}

    def report(self) -> None:
        """Call it often. It says nothing while there is no news."""
        self._advise_anew_if_due()
        if not self._link.connected:
            return
        dispatcher, cluster, now = self._dispatcher, self._cluster, monotonic()
        observations = dispatcher.take_observations(self._told[0] != self._link.connections)
        busy, queued = dispatcher.busy_models() & self._admission.schedulers.keys(), self.held()
        for scheduler in map(self._admission.schedulers.__getitem__, busy):
            queued[scheduler.name] += scheduler.queued
        loads, uses_shm = self._admission.loads(busy), bool(self._shm.pool.regions)
        asks, problem = self.asks_for_triton(now), self._own_problem()
        told = self._link.connections, (loads, +queued, uses_shm, asks, problem)
        if not (observations or cluster.used or told != self._told):
            return
        replicas = cluster.replicas.items()
        answered = {
            at: each.answered_at for at, each in replicas if each.answered_at > self._told_at
        }
        news = WorkerNews(
            observations, loads, +queued, cluster.used, answered, uses_shm, asks, problem
        )
        self._link.tell(NEWS, news)
        self._told, self._told_at, cluster.used = told, now, set()

    def _own_problem(self) -> str:
        problem = ""
        for replica in self._cluster.replicas.values():
            if replica.up and not (problem := self._shm.problem(replica)):
                return ""
        if problem:
            return f"shm.mode is required, but {problem}"
        return "" if self._settings.current.scale_to_zero else "no Triton is reachable"

    def _advice(self, address: str, model: Model) -> Advice:
        settings, health = self._settings.current, self._board[HEALTH].get((address, model.key))
        advice = routing_advice(model, health, not settings.tenants, settings.loading.on_demand)
        if not advice.fault and self._board.get(SUPERVISOR).restarting:
            return Advice(fault="unavailable while Triton is restarted")
        # With no coordinator, no probe is worth waiting for.
        return advice if self._link.connected else advice._replace(standby=Standby.NO)

    def _advise_anew_if_due(self) -> None:
        facts = self._board.get(SUPERVISOR).restarting, self._link.connected
        if facts != self._advised_with:
            self._advised_with = facts
            self._admission.follow_all()

    def _follow(self, changed: Changed) -> None:
        self.snapshot.follow(self._board, places := changed[HEALTH])
        self._advise_anew_if_due()
        self._admission.follow(filter(self._has_other_advice, places))
        replicas = self.snapshot.replicas.values()
        for key in {key for _, key in places}:
            found = [replica.models[key] for replica in replicas if key in replica.models]
            # A reload makes a model cold for a moment, which must not move an alias's callers.
            if any(health.ready and health.evidence.warm for health in found):
                self.proven.add(key)
            elif all(health.down for health in found):
                self.proven.discard(key)
            self._only_fails_until.pop(key, None)
            if until := only_fails_until(found):
                self._only_fails_until[key] = until

    def _has_other_advice(self, place: Place) -> bool:
        if not (capacity := self._admission.capacity(place)):
            return False
        return self._advice(place[0], capacity.limit.model) != (capacity.advised, capacity.fault)

    def _follow_loads(self, _: Changed) -> None:
        others = [loads for pid, loads in self._board[LOADS].items() if pid != self._link.own_pid]
        self._admission.set_other_workers(load for loads in others for load in loads)
