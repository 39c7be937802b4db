"""Keeps the queues in step with the replicas and their health, and waits in them."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import monotonic

from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.cpu import CpuLoad
from gateway.admission.ejection import Ejection
from gateway.admission.entry import QueueEntry
from gateway.admission.limit import ConcurrencyLimit, OtherWorkers
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.model_queue import REVIEW_EVERY, TURNS_EVERY, ModelQueue
from gateway.config.live import LiveSettings
from gateway.errors import Unavailable
from gateway.runtime.shared_numbers import Numbers
from gateway.runtime.state_dir import SharedStateDir
from gateway.tensors.model import Model
from gateway.triton.cluster import Cluster

_POLL_EVERY = 0.001  # for a permit of `max_inflight` that another worker may have freed
_LONGEST_PAUSE = 3.0
_REFUSE_BEFORE_DEADLINE = 0.05
_NO_WORKERS = OtherWorkers()

Load = tuple[str, str, int, bool]  # a replica, a model key, the items there, and whether more wait


@dataclass(frozen=True, slots=True)
class HealthAdvice:
    """What health says about where requests may go. Both maps are by replica and model key."""

    unhealthy: dict[tuple[str, str], str] = field(default_factory=dict)  # gives the reason
    standby: dict[tuple[str, str], Standby] = field(default_factory=dict)
    stale: bool = False  # nobody is evaluating health, so no probe is worth waiting for
    on_demand: bool = False  # a new model serves its callers before its first probe

    def standby_of(self, address: str, model: Model) -> Standby:
        # A batching model that health has yet to see is about to get its first probe.
        unknown = Standby.PAUSED if model.mixes_requests and not self.on_demand else Standby.COLD
        return Standby.NO if self.stale else self.standby.get((address, model.key), unknown)


class AdmissionController:
    def __init__(
        self,
        settings: LiveSettings,
        cluster: Cluster,
        state_dir: SharedStateDir,
        cpu: CpuLoad,
        numbers: Numbers,
    ) -> None:
        self.queues: dict[str, ModelQueue] = {}  # by model key
        self.paused_callers = Counter[str]()  # by model key
        self._settings = settings
        self._cluster = cluster
        self._state_dir = state_dir
        self._cpu = cpu
        self._numbers = numbers
        self._health = HealthAdvice()
        self._changed = asyncio.Event()
        self._caps: dict[tuple[str, str], MaxInflight] = {}  # by replica and model name
        self._polls_seen: dict[str, int] = {}  # by replica
        self._followed: object = None  # the settings at the last `follow_cluster`
        self._polling: set[ModelQueue] = set()
        self._other_workers: dict[tuple[str, str], OtherWorkers] = {}
        self._any_paused = False

    async def admit(self, model: Model, entry: QueueEntry) -> None:
        """Returns once the entry has a permit, which must be given back with `release`."""
        if self._followed is not self._settings.current:
            self.follow_cluster()  # `max_inflight` may have changed
        # A sequence whose next step was held back could idle out in Triton.
        may_pause = self._any_paused and not (entry.probe or entry.next_step)
        if may_pause and self.queue_for(model, entry).paused_for(entry):
            await self._wait_for_the_probe(model, entry)
        queue = self.queues.get(model.key)
        if not (queue and queue.try_enter(entry)):
            await self._wait(self.queue_for(model, entry), entry)

    def release(self, model: Model, entry: QueueEntry, answered_after: float | None = None) -> None:
        self.queues[model.key].release(entry, answered_after)

    def stream_began(self, model: Model, entry: QueueEntry) -> None:
        queue = self.queues[model.key]
        queue.capacities[entry.address].stream_began(entry)
        if queue.waiting:
            queue.dispatch()  # the limit may have grown

    def loads(self) -> list[Load]:
        """What this worker tells the others."""
        return [
            (address, key, capacity.load, bool(queue.waiting))
            for key, queue in self.queues.items()
            for address, capacity in queue.capacities.items()
            if capacity.load or queue.waiting
        ]

    def set_other_workers(self, loads: Iterable[Load]) -> None:
        """Without this, a gateway's workers would take each other for Triton's other clients."""
        found: dict[tuple[str, str], OtherWorkers] = {}
        for address, key, load, waiting in loads:
            rest = found.get((address, key), _NO_WORKERS)
            found[address, key] = OtherWorkers(rest.load + load, rest.waiting + waiting)
        for address, key in found.keys() | self._other_workers.keys():
            if (queue := self.queues.get(key)) and (capacity := queue.capacities.get(address)):
                capacity.limit.workers = found.get((address, key), _NO_WORKERS)
        self._other_workers = found

    def record_success(self, model: Model, address: str) -> None:
        queue = self.queues.get(model.key)
        capacity = queue and queue.capacities.get(address)
        if capacity and capacity.ejection.failing:
            capacity.ejection.succeeded()

    def queue_for(self, model: Model, entry: QueueEntry) -> ModelQueue:
        """Raises if no replica could take the entry."""
        queue = self.queues.get(model.key)
        if queue is None or not queue.serves(entry):
            raise self.unavailable(model)
        return queue

    def available(self, model: Model) -> dict[str, ReplicaCapacity]:
        """The replicas that take requests for this version of the model, by address."""
        capacities = self.queues[model.key].capacities if model.key in self.queues else {}
        return {a: each for a, each in capacities.items() if each.present and each.healthy}

    def idle_instances(self, model: Model) -> int:
        """How many instances have no call of this worker's, and no call waiting for them."""
        queue = self.queues.get(model.key)
        return queue.idle_instances() if queue else 0

    def unavailable(self, model: Model) -> Unavailable:
        reasons = [why for (_, key), why in self._health.unhealthy.items() if key == model.key]
        why = reasons[0] if reasons else "on no replica that is up"
        return Unavailable(f'model "{model.name}" is {why}; retry later')

    async def _wait_for_the_probe(self, model: Model, entry: QueueEntry) -> None:
        left = entry.deadline - monotonic() - _REFUSE_BEFORE_DEADLINE
        self.paused_callers[model.key] += 1
        try:
            async with asyncio.timeout(min(left, _LONGEST_PAUSE)):
                while self.queue_for(model, entry).paused_for(entry):
                    await self._changed.wait()
        except TimeoutError:
            if left < _LONGEST_PAUSE:
                why = "is being probed, which takes longer than the deadline allows"
                raise Unavailable(f'model "{model.name}" {why}; retry') from None
        finally:
            self.paused_callers[model.key] -= 1
            if not self.paused_callers[model.key]:
                del self.paused_callers[model.key]

    async def _wait(self, queue: ModelQueue, entry: QueueEntry) -> None:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[None] = loop.create_future()
        queue.wait(entry, outcome)
        if queue not in self._polling:
            self._poll_later(queue)
        timer, max_wait = None, queue.shedding.max_wait(entry)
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

    def _poll_later(self, queue: ModelQueue) -> None:
        self._polling.add(queue)
        delay = _POLL_EVERY if queue.capped else TURNS_EVERY if queue.opens_soon else REVIEW_EVERY
        asyncio.get_running_loop().call_later(delay, self._poll, queue)

    def _poll(self, queue: ModelQueue) -> None:
        queue.dispatch()
        if queue.waiting:
            self._poll_later(queue)
        else:
            self._polling.discard(queue)

    def set_health(self, advice: HealthAdvice) -> None:
        if advice != self._health:
            self._health = advice
            self.follow_cluster()

    def follow_cluster(self) -> None:
        """Adds and removes queues and replicas, and adapts the limits to new statistics."""
        self._followed, present = self._settings.current, set()
        for replica in self._cluster.live():
            new_statistics = self._polls_seen.get(replica.address) != replica.polls
            for model in replica.catalog.by_key.values():
                present.add(capacity := self._capacity(replica.address, model))
                if new_statistics:
                    shared = self.queues[model.key].fair is not None
                    capacity.adapt(replica.catalog.timing(model), replica.polled_at, shared)
        self._polls_seen = {replica.address: replica.polls for replica in self._cluster.live()}
        for key, queue in list(self.queues.items()):
            self._update(queue, present)
            if not queue.capacities:
                del self.queues[key]
        self._set_caps()
        for queue in self.queues.values():
            queue.dispatch()
        self._any_paused = any(capacity.standby is Standby.PAUSED for capacity in present)
        self._changed.set()
        self._changed = asyncio.Event()

    def _capacity(self, address: str, model: Model) -> ReplicaCapacity:
        if model.key not in self.queues:
            self.queues[model.key] = ModelQueue(
                model.name, monotonic, self._cpu.wait, self._numbers
            )
        if self._settings.current.tenants:
            self.queues[model.key].share_among_tenants(model.key)
        capacities = self.queues[model.key].capacities
        if address not in capacities:
            limit, ejection = ConcurrencyLimit(model), Ejection(monotonic)
            capacities[address] = ReplicaCapacity(address, limit, ejection)
        if capacities[address].limit.model != model:
            capacities[address].limit = ConcurrencyLimit(model)
        return capacities[address]

    def _update(self, queue: ModelQueue, present: set[ReplicaCapacity]) -> None:
        changed = False
        for address, capacity in list(queue.capacities.items()):
            model = capacity.limit.model
            now = capacity in present, (address, model.key) not in self._health.unhealthy
            changed |= now != (capacity.present, capacity.healthy)
            capacity.present, capacity.healthy = now
            capacity.standby = self._health.standby_of(address, model)
            if not capacity.present and not capacity.inflight:
                del queue.capacities[address]
        if changed:
            for entry in [each for each in queue.waiting if not queue.serves(each)]:
                queue.refuse(entry, self.unavailable(model))

    def _set_caps(self) -> None:
        """Opens, resizes and closes the counts for `max_inflight`."""
        unused = set(self._caps)
        for queue in self.queues.values():
            for address, capacity in queue.capacities.items():
                name, capacity.cap = capacity.limit.model.name, None
                if size := self._settings.current.for_model(name).max_inflight:
                    if (address, name) not in self._caps:
                        path = self._state_dir.path("cap", address, name)
                        self._caps[address, name] = MaxInflight(path, size, monotonic)
                    capacity.cap = self._caps[address, name]
                    capacity.cap.size = size
                    unused.discard((address, name))
        for key in unused:
            self._caps.pop(key).close()
