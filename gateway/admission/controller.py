"""Keeps a scheduler for each version of a model, in step with the replicas and their health."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gateway.admission import refusals
from gateway.admission.capacity import ReplicaCapacity, Standby
from gateway.admission.cpu import CpuLoad
from gateway.admission.job import Job
from gateway.admission.limit import OtherWorkers
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.scheduler import OnRelease, Scheduler
from gateway.admission.split_batch import SplitBatch
from gateway.config.live import LiveSettings
from gateway.errors import Unavailable
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.tensors.model import Model
from gateway.triton.mirror import MirroredCluster
from gateway.triton.published import Place
from gateway.triton.replica import Replica

_NO_WORKERS = OtherWorkers()
_IDLE_BELOW = 0.01  # seconds of other clients' work between two polls, such as a probe

Load = tuple[str, str, int, bool]  # a replica, a model key, the items there, and whether more wait


class Advice(NamedTuple):
    """What health says about one model on one replica."""

    standby: Standby = Standby.NO
    fault: str = ""  # why it gets no requests


class AdmissionController:
    """Its work grows with what changes, and not with the number of replicas and models."""

    def __init__(
        self, settings: LiveSettings, cluster: MirroredCluster, cpu: CpuLoad, numbers: SharedNumbers
    ) -> None:
        self.schedulers: dict[str, Scheduler] = {}  # by model key
        self.on_change: Callable[[Scheduler], None] = lambda _: None  # its jobs need a tick
        self.on_release: OnRelease = lambda *_: None
        self.advice: Callable[[str, Model], Advice] = lambda address, model: Advice()
        self.called = defaultdict[str, set[str]](set)  # by replica: the keys since its last poll
        self._settings = settings
        self._cluster = cluster
        self._cpu = cpu
        self._numbers = numbers
        self._caps: dict[tuple[str, str], MaxInflight] = {}  # by replica and model name
        self._leaving: set[Place] = set()  # gone, but with calls that have not ended
        self._adapted: dict[str, tuple[float, set[str]]] = {}  # by replica: when, and the busy keys
        self._followed: object = None  # the settings at the last `follow_all`
        self._other_workers: dict[Place, OtherWorkers] = {}

    def scheduler(self, model: Model) -> Scheduler:
        """Raises if no replica has the model."""
        if self._followed is not self._settings.current:
            self.follow_all()  # `max_inflight` may have changed
        if (scheduler := self.schedulers.get(model.key)) is None:
            raise self.unavailable(model)
        return scheduler

    def capacity(self, place: Place) -> ReplicaCapacity | None:
        scheduler = self.schedulers.get(place[1])
        return scheduler.replicas.get(place[0]) if scheduler else None

    def split(self, piece: Job, rows: int, now: float) -> SplitBatch:
        """A model that has no scheduler may yet be loaded again, so it gets an empty one."""
        model = piece.model
        scheduler = self.schedulers.get(model.key) or Scheduler(model, self._numbers)
        return scheduler.split(piece, rows, now)

    def available(self, model: Model) -> dict[str, ReplicaCapacity]:
        """The replicas that take requests for this version of the model, by address."""
        replicas = self.schedulers[model.key].replicas if model.key in self.schedulers else {}
        return {a: each for a, each in replicas.items() if each.present and not each.fault}

    def unavailable(self, model: Model) -> Unavailable:
        scheduler = self.schedulers.get(model.key)
        return refusals.unavailable(model.name, scheduler.replicas.fault if scheduler else "")

    def loads(self, keys: Iterable[str]) -> list[Load]:
        """What this worker tells the others about these models."""
        return [
            (address, key, capacity.load, bool(scheduler.waiting.length))
            for key in keys
            if (scheduler := self.schedulers.get(key))
            for address, capacity in scheduler.replicas.items()
            if capacity.load or scheduler.waiting.length
        ]

    def set_other_workers(self, loads: Iterable[Load]) -> None:
        """Without this, a gateway's workers would take each other for Triton's other clients."""
        found: dict[Place, OtherWorkers] = {}
        for address, key, load, waiting in loads:
            rest = found.get((address, key), _NO_WORKERS)
            found[address, key] = OtherWorkers(rest.load + load, rest.waiting + waiting)
        for place in found.keys() | self._other_workers.keys():
            if capacity := self.capacity(place):
                capacity.limit.workers = found.get(place, _NO_WORKERS)
        self._other_workers = found

    def follow_all(self) -> None:
        self._followed = self._settings.current
        self.follow([(at, key) for key, each in self.schedulers.items() for at in each.replicas])

    def follow(self, places: Iterable[Place]) -> None:
        """For where a model has come or gone, or its config or its health has changed."""
        places, self._leaving = [*places, *self._leaving], set()
        for place in places:
            self._follow(*place)
        for key in {key for _, key in places} & self.schedulers.keys():
            scheduler = self.schedulers[key]
            scheduler.replicas.capped = any(each.cap for each in scheduler.replicas.values())
            if scheduler.queued:
                self.on_change(scheduler)
            if not scheduler.replicas:
                del self.schedulers[key]
        if places and self._caps:
            self._close_unused_caps()
        for address in {*self.called, *self._adapted} - self._cluster.replicas.keys():
            self.called.pop(address, None)
            self._adapted.pop(address, None)

    def adapt(self, replica: Replica) -> None:
        """After a poll. An idle model needs it only once."""
        catalog, address = replica.catalog, replica.address
        polled_at, was_busy = self._adapted.get(address, (0.0, set()))
        busy = self.called.pop(address, set())
        if worked := [key for key, each in catalog.timings.items() if each.total > _IDLE_BELOW]:
            busy.update(worked)
            busy.update(key for key, model in catalog.by_key.items() if model.steps)
        for key in busy | was_busy:
            if (capacity := self.capacity((address, key))) and capacity.present:
                if key not in was_busy and polled_at:
                    capacity.limit.others.idle(polled_at)
                scheduler, timing = self.schedulers[key], catalog.timing(capacity.limit.model)
                capacity.adapt(timing, catalog.counted_at, scheduler.waiting.shares is not None)
                if capacity.inflight:
                    busy.add(key)
                    self.called[address].add(key)
                if scheduler.queued:
                    self.on_change(scheduler)
        self._adapted[address] = catalog.counted_at, busy

    def _follow(self, address: str, key: str) -> None:
        replica, settings = self._cluster.replicas.get(address), self._settings.current
        if model := replica.catalog.by_key.get(key) if replica and replica.up else None:
            if key not in self.schedulers:
                self.schedulers[key] = Scheduler(model, self._numbers, self._cpu.wait)
                self.schedulers[key].on_release = self.on_release
            if settings.tenants:
                self.schedulers[key].share_among_tenants()
            self.schedulers[key].add_replica(address, model)
        if not (capacity := self.capacity((address, key))):
            return
        capacity.present, model = model is not None, capacity.limit.model
        capacity.advised, capacity.fault = self.advice(address, model)
        capacity.reserve(0)
        capacity.cap = None
        if not (capacity.present or capacity.inflight):
            del self.schedulers[key].replicas[address]
            return
        if not capacity.present:
            self._leaving.add((address, key))
        if size := settings.for_model(name := model.name).max_inflight:
            if (address, name) not in self._caps:
                self._caps[address, name] = MaxInflight(self._numbers, address, name, size)
            capacity.cap = self._caps[address, name]
            capacity.cap.size = size
            if capacity.fault and len(self._cluster.versions(name)) > 1:
                # Or a hung version would keep the permits that the others need.
                capacity.cap.release_where(lambda job: job.model.key == key)
                capacity.cap = None

    def _close_unused_caps(self) -> None:
        capped = (each.replicas for each in self.schedulers.values() if each.replicas.capped)
        used = {capacity.cap for replicas in capped for capacity in replicas.values()}
        for key in [key for key, cap in self._caps.items() if cap not in used]:
            self._caps.pop(key).close()
