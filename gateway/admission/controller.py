"""Keeps a queue for each model, in step with the replicas and their health, and waits in them."""

import asyncio
import contextlib
import math
from time import monotonic

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.cpu import CpuLoad
from gateway.admission.entry import QueueEntry
from gateway.admission.limit import ConcurrencyLimit
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.model_queue import ModelQueue
from gateway.config.live import LiveSettings
from gateway.errors import Unavailable
from gateway.runtime.state_dir import SharedStateDir
from gateway.tensors.model import Model
from gateway.triton.cluster import Cluster

_POLL_EVERY = 0.001  # for a permit of `max_inflight` that another worker may have freed
_LONGEST_PAUSE = 3.0


class AdmissionController:
    def __init__(
        self, settings: LiveSettings, cluster: Cluster, state_dir: SharedStateDir, cpu: CpuLoad
    ) -> None:
        self.queues: dict[str, ModelQueue] = {}  # by model
        self._settings = settings
        self._cluster = cluster
        self._state_dir = state_dir
        self._cpu = cpu
        self._unhealthy: dict[tuple[str, str], str] = {}  # the reason, by replica and model
        self._not_paused: set[str] = set()
        self._health_changed = asyncio.Event()
        self._polls_seen: dict[str, int] = {}  # by replica
        self._followed: object = None  # the settings at the last `follow_cluster`
        self._polling: set[ModelQueue] = set()

    async def admit(self, model: Model, entry: QueueEntry) -> None:
        """Returns once the entry has a permit, which must be given back with `release`."""
        if model.mixes_requests and model.name not in self._not_paused and not entry.probe:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_PAUSE):
                    while model.name not in self._not_paused:
                        await self._health_changed.wait()
        if self._followed is not self._settings.current:
            self.follow_cluster()  # `max_inflight` may have changed
        queue = self.queue_for(model.name, entry)
        if not queue.try_enter(entry):
            await self._wait(queue, entry)

    def release(self, model: Model, entry: QueueEntry, answered_after: float | None = None) -> None:
        self.queues[model.name].release(entry, answered_after)

    def queue_for(self, name: str, entry: QueueEntry) -> ModelQueue:
        """Raises if no replica could take the entry."""
        queue = self.queues.get(name)
        if queue is None or not queue.serves(entry):
            raise self.unavailable(name)
        return queue

    def available(self, name: str) -> set[str]:
        """The addresses of the replicas that take requests for this model."""
        capacities = self.queues[name].capacities.values() if name in self.queues else ()
        return {each.address for each in capacities if each.present and each.healthy}

    def unavailable(self, name: str) -> Unavailable:
        reasons = [why for (_, model), why in self._unhealthy.items() if model == name]
        why = reasons[0] if reasons else "on no replica that is up"
        return Unavailable(f'model "{name}" is {why}; retry later')

    async def _wait(self, queue: ModelQueue, entry: QueueEntry) -> None:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[None] = loop.create_future()
        queue.wait(entry, outcome)
        if queue.capped and queue not in self._polling:
            self._polling.add(queue)
            loop.call_later(_POLL_EVERY, self._poll, queue)
        timer, max_wait = None, queue.max_wait(entry)
        if max_wait < math.inf and not entry.committed:
            timer = loop.call_later(max_wait, queue.waited_too_long, entry)
        try:
            await outcome
        except asyncio.CancelledError:
            queue.leave(entry, entry.hung_up)
            if not outcome.cancelled() and not outcome.exception():
                queue.release(entry)  # it was granted a permit in the same instant
            raise
        finally:
            if timer:
                timer.cancel()

    def _poll(self, queue: ModelQueue) -> None:
        queue.dispatch()
        if queue.waiting:
            asyncio.get_running_loop().call_later(_POLL_EVERY, self._poll, queue)
        else:
            self._polling.discard(queue)

    def set_health(self, unhealthy: dict[tuple[str, str], str], not_paused: set[str]) -> None:
        """A batching model that is missing from `not_paused` makes its callers wait for a probe."""
        if (unhealthy, not_paused) != (self._unhealthy, self._not_paused):
            self._unhealthy, self._not_paused = unhealthy, not_paused
            self._health_changed.set()
            self._health_changed = asyncio.Event()
            self.follow_cluster()

    def follow_cluster(self) -> None:
        """Adds and removes queues and replicas, and adapts the limits to new statistics."""
        self._followed = self._settings.current
        for replica in self._cluster.live():
            new_statistics = self._polls_seen.get(replica.address) != replica.polls
            for versions in replica.catalog.models.values():
                capacity = self._capacity(replica.address, versions[""])
                if new_statistics and (timing := replica.catalog.timing(versions[""])):
                    capacity.limit.adapt(timing, capacity.was_reached)
                    capacity.was_reached = False
        self._polls_seen = {replica.address: replica.polls for replica in self._cluster.live()}
        for name, queue in list(self.queues.items()):
            self._update(name, queue)

    def _capacity(self, address: str, model: Model) -> ReplicaCapacity:
        if model.name not in self.queues:
            self.queues[model.name] = ModelQueue(model.name, monotonic, self._cpu.wait)
        capacities = self.queues[model.name].capacities
        if address not in capacities:
            capacities[address] = ReplicaCapacity(address, ConcurrencyLimit(model))
        capacity = capacities[address]
        if capacity.limit.model != model:
            capacity.limit = ConcurrencyLimit(model)
        self._set_cap(capacity, self._settings.current.for_model(model.name).max_inflight)
        return capacity

    def _set_cap(self, capacity: ReplicaCapacity, size: int | None) -> None:
        if size and capacity.cap:
            capacity.cap.size = size
        elif size:
            path = self._state_dir.path("cap", capacity.address, capacity.limit.model.name)
            capacity.cap = MaxInflight(path, size, monotonic)
        elif capacity.cap:
            capacity.cap.close()
            capacity.cap = None

    def _update(self, name: str, queue: ModelQueue) -> None:
        holders = {replica.address for replica in self._cluster.holders(name)}
        changed = False
        for address, capacity in list(queue.capacities.items()):
            now = address in holders, (address, name) not in self._unhealthy
            changed |= now != (capacity.present, capacity.healthy)
            capacity.present, capacity.healthy = now
            if not capacity.present and not capacity.inflight:
                del queue.capacities[address]
                self._set_cap(capacity, None)
        if changed:
            for entry in [each for each in queue.waiting.in_order() if not queue.serves(each)]:
                queue.refuse(entry, self.unavailable(name))
        queue.dispatch()
        if not queue.capacities:
            del self.queues[name]
