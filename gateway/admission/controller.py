"""Keeps a scheduler for each version of a model, in step with the replicas and their health."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gateway.admission import refusals
from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.cpu import CpuLoad
from gateway.admission.job import Job
from gateway.admission.limit import OtherWorkers
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.scheduler import Scheduler
from gateway.admission.split_batch import SplitBatch
from gateway.config.live import LiveSettings
from gateway.errors import Unavailable
from gateway.runtime.shared_numbers import Numbers
from gateway.runtime.state_dir import SharedStateDir
from gateway.tensors.model import Model
from gateway.triton.cluster import Cluster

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
        self.schedulers: dict[str, Scheduler] = {}  # by model key
        self.on_change: Callable[[Scheduler], None] = lambda _: None  # its jobs need a tick
        self._settings = settings
        self._cluster = cluster
        self._state_dir = state_dir
        self._cpu = cpu
        self._numbers = numbers
        self._health = HealthAdvice()
        self._faults: dict[str, str] = {}  # by model key
        self._caps: dict[tuple[str, str], MaxInflight] = {}  # by replica and model name
        self._polls_seen: dict[str, int] = {}  # by replica
        self._followed: object = None  # the settings at the last `follow_cluster`
        self._other_workers: dict[tuple[str, str], OtherWorkers] = {}

    def scheduler(self, model: Model) -> Scheduler:
        """Raises if no replica has the model."""
        if self._followed is not self._settings.current:
            self.follow_cluster()  # `max_inflight` may have changed
        if (scheduler := self.schedulers.get(model.key)) is None:
            raise self.unavailable(model)
        return scheduler

    def split(self, piece: Job, rows: int, now: float) -> SplitBatch:
        """A model that has no scheduler may yet be loaded again, so it gets an empty one."""
        model = piece.model
        scheduler = self.schedulers.get(model.key) or Scheduler(model, self._numbers)
        return scheduler.split(piece, rows, now)

    def available(self, model: Model) -> dict[str, ReplicaCapacity]:
        """The replicas that take requests for this version of the model, by address."""
        replicas = self.schedulers[model.key].replicas if model.key in self.schedulers else {}
        return {a: each for a, each in replicas.items() if each.present and each.healthy}

    def unavailable(self, model: Model) -> Unavailable:
        return refusals.unavailable(model.name, self._faults.get(model.key, ""))

    def waiting_for_probes(self) -> list[str]:
        """The keys of the models whose callers a pause is holding back."""
        return [key for key, each in self.schedulers.items() if each.waits_for_a_probe()]

    def loads(self) -> list[Load]:
        """What this worker tells the others."""
        return [
            (address, key, capacity.load, bool(scheduler.waiting.length))
            for key, scheduler in self.schedulers.items()
            for address, capacity in scheduler.replicas.items()
            if capacity.load or scheduler.waiting.length
        ]

    def set_other_workers(self, loads: Iterable[Load]) -> None:
        """Without this, a gateway's workers would take each other for Triton's other clients."""
        found: dict[tuple[str, str], OtherWorkers] = {}
        for address, key, load, waiting in loads:
            rest = found.get((address, key), _NO_WORKERS)
            found[address, key] = OtherWorkers(rest.load + load, rest.waiting + waiting)
        for address, key in found.keys() | self._other_workers.keys():
            if (each := self.schedulers.get(key)) and (capacity := each.replicas.get(address)):
                capacity.limit.workers = found.get((address, key), _NO_WORKERS)
        self._other_workers = found

    def set_health(self, advice: HealthAdvice) -> None:
        if advice != self._health:
            self._health = advice
            self._faults = {key: why for (_, key), why in reversed(advice.unhealthy.items())}
            self.follow_cluster()

    def follow_cluster(self) -> None:
        """Adds and removes schedulers and replicas, and adapts the limits to new statistics."""
        self._followed, present = self._settings.current, set()
        for replica in self._cluster.live():
            new_statistics = self._polls_seen.get(replica.address) != replica.polls
            for key, model in replica.catalog.by_key.items():
                if not (scheduler := self.schedulers.get(key)):
                    scheduler = Scheduler(model, self._numbers, self._cpu.wait)
                    self.schedulers[key] = scheduler
                if self._settings.current.tenants:
                    scheduler.share_among_tenants()
                present.add(capacity := scheduler.add_replica(replica.address, model))
                if new_statistics:
                    shared = scheduler.waiting.shares is not None
                    capacity.adapt(replica.catalog.timing(model), replica.polled_at, shared)
        self._polls_seen = {replica.address: replica.polls for replica in self._cluster.live()}
        for key, scheduler in self.schedulers.items():
            scheduler.replicas.fault = self._faults.get(key, "")
            for address, capacity in list(scheduler.replicas.items()):
                capacity.present = capacity in present
                capacity.healthy = (address, key) not in self._health.unhealthy
                capacity.standby = self._health.standby_of(address, capacity.limit.model)
                if not capacity.present and not capacity.inflight:
                    del scheduler.replicas[address]
        self._set_caps()
        for key, scheduler in list(self.schedulers.items()):
            if scheduler.queued:
                self.on_change(scheduler)
            if not scheduler.replicas:
                del self.schedulers[key]

    def _set_caps(self) -> None:
        """Opens, resizes and closes the counts for `max_inflight`."""
        unused = set(self._caps)
        for scheduler in self.schedulers.values():
            size = self._settings.current.for_model(name := scheduler.name).max_inflight
            scheduler.replicas.capped = bool(size and scheduler.replicas)
            for address, capacity in scheduler.replicas.items():
                capacity.cap = None
                if size:
                    if (address, name) not in self._caps:
                        path = self._state_dir.path("cap", address, name)
                        self._caps[address, name] = MaxInflight(path, size)
                    capacity.cap = self._caps[address, name]
                    capacity.cap.size = size
                    unused.discard((address, name))
        for key in unused:
            self._caps.pop(key).close()
