"""A gate for each model, with lanes that follow the replicas and their health."""

import asyncio
import contextlib
import math
from time import monotonic

from gateway.admission.capacity import Permit, ReplicaCapacity
from gateway.admission.cpu import CpuLoad
from gateway.admission.limit import ConcurrencyLimit
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.model_queue import ModelQueue
from gateway.admission.priority_queue import QueueEntry
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.errors import HungUp, Unavailable
from gateway.runtime.state_dir import SharedStateDir
from gateway.tensors.model import Model
from gateway.triton.cluster import Cluster
from gateway.triton.replica import Replica

_CAP_POLL = 0.001
_LONGEST_PAUSE = 3.0


class AdmissionController:
    def __init__(
        self, settings: Settings, cluster: Cluster, state_dir: SharedStateDir, cpu: CpuLoad
    ) -> None:
        self.by_model: dict[str, ModelQueue] = {}
        self._settings = settings
        self._cluster = cluster
        self._state_dir = state_dir
        self._cpu = cpu
        self._unhealthy: dict[tuple[str, str], str] = {}  # by replica and model: why
        self._not_paused: set[str] = set()
        self._health_changed = asyncio.Event()
        self._polls: dict[str, int] = {}
        self._polled: set[ModelQueue] = set()

    def set_health(self, unhealthy: dict[tuple[str, str], str], not_paused: set[str]) -> None:
        """Callers of models outside `unheld` wait, as a probe that may be refused is under way."""
        if (unhealthy, not_paused) != (self._unhealthy, self._not_paused):
            self._unhealthy, self._not_paused = unhealthy, not_paused
            self._health_changed.set()
            self._health_changed = asyncio.Event()
            self.follow_cluster()

    def follow_cluster(self) -> None:
        for replica in self._cluster.live():
            fresh = self._polls.get(replica.address) != replica.polls
            for versions in replica.catalog.models.values():
                capacity = self._lane(replica, versions[""])
                if fresh and (timing := replica.catalog.timing(versions[""])):
                    capacity.limit.adapt(timing, capacity.was_reached)
                    capacity.was_reached = False
        self._polls = {replica.address: replica.polls for replica in self._cluster.live()}
        for name, gate in list(self.by_model.items()):
            self._update(name, gate)

    def _lane(self, replica: Replica, model: Model) -> ReplicaCapacity:
        settings = self._settings.for_model(model.name)
        if model.name not in self.by_model:
            max_wait = (settings.max_queue_ms or self._settings.max_queue_ms or math.inf) / 1000
            max_queued = self._settings.limits.max_queued_requests
            gate = ModelQueue(model.name, monotonic, max_queued, max_wait, self._cpu.wait)
            self.by_model[model.name] = gate
        capacities = self.by_model[model.name].capacities
        if replica.address not in capacities:
            capacities[replica.address] = ReplicaCapacity(replica.address, ConcurrencyLimit(model))
            if settings.max_inflight:
                path = self._state_dir.path("cap", replica.address, model.name)
                capacities[replica.address].cap = MaxInflight(
                    path, settings.max_inflight, monotonic
                )
        capacity = capacities[replica.address]
        if capacity.limit.model != model:
            capacity.limit = ConcurrencyLimit(model)
        return capacity

    def _update(self, name: str, gate: ModelQueue) -> None:
        holders = {replica.address for replica in self._cluster.holders(name)}
        closed = False
        for address, capacity in list(gate.capacities.items()):
            was = capacity.present, capacity.healthy
            capacity.present, capacity.healthy = (
                address in holders,
                (address, name) not in self._unhealthy,
            )
            closed |= was != (capacity.present, capacity.healthy)
            if not capacity.present and not capacity.inflight:
                del gate.capacities[address]
                if capacity.cap:
                    capacity.cap.close()
        for entry in [t for t in gate.queue if not gate.serves(t)] if closed else ():
            gate.refuse(entry, self.unavailable(name))
        gate.dispatch()
        if not gate.capacities:
            del self.by_model[name]

    def serving(self, name: str, entry: QueueEntry) -> ModelQueue:
        gate = self.by_model.get(name)
        if gate is None or not gate.serves(entry):
            raise self.unavailable(name)
        return gate

    def unavailable(self, name: str) -> Unavailable:
        reasons = [why for (_, model), why in self._unhealthy.items() if model == name]
        why = reasons[0] if reasons else "on no replica that is up"
        return Unavailable(f'model "{name}" is {why}; retry later')

    async def admit(
        self, context: RequestContext, model: Model, entry: QueueEntry
    ) -> tuple[ModelQueue, Permit]:
        if model.mixes_requests and model.name not in self._not_paused and not entry.probe:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_PAUSE):
                    while model.name not in self._not_paused:
                        await self._health_changed.wait()
        gate = self.serving(model.name, entry)
        return gate, gate.try_enter(entry) or await self._wait(context, gate, entry)

    async def _wait(self, context: RequestContext, gate: ModelQueue, entry: QueueEntry) -> Permit:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[Permit] = loop.create_future()
        gate.wait(entry, outcome)
        if gate.capped and gate not in self._polled:
            self._polled.add(gate)
            loop.call_later(_CAP_POLL, self._poll, gate)
        timer = None
        if gate.max_wait < math.inf and not entry.committed:
            timer = loop.call_later(gate.max_wait, gate.waited_too_long, entry)
        try:
            return await outcome
        except asyncio.CancelledError:
            gate.leave(entry, hung_up=isinstance(context.interruption, HungUp))
            if not outcome.cancelled() and not outcome.exception():
                gate.release(outcome.result())  # granted in the same instant
            raise
        finally:
            if timer:
                timer.cancel()

    def _poll(self, gate: ModelQueue) -> None:
        gate.dispatch()
        if gate.queue:
            asyncio.get_running_loop().call_later(_CAP_POLL, self._poll, gate)
        else:
            self._polled.discard(gate)
