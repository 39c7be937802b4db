"""How much of one model's work one replica has, and whether it can take more."""

import enum
from dataclasses import dataclass, field

from gateway.admission.ejection import Ejection
from gateway.admission.engine_limit import EngineLimit
from gateway.admission.entry import QueueEntry
from gateway.admission.latency import LatencyEstimate
from gateway.admission.limit import DEFAULT_LIMIT, ConcurrencyLimit
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.model_time import ModelTime
from gateway.tensors.model import Timing

_MARGIN = 0.01  # seconds; an answer that comes just too late wastes the model's time
_SPEED_LASTS = 0.005
_TAKEN_WITHIN, _LONGEST_DRAIN = 0.01, 0.25  # for a request that must be alone
# A slow replica is tried again with one request, which may miss its deadline. So that is rare.
_RETRY_AFTER_REQUESTS, _RETRY_AFTER_SECONDS = 200, 30.0


class Standby(enum.IntEnum):
    """Requests go to the replicas with the lowest value. The others stand by."""

    NO = 0
    COLD = 1  # its first probe has not ended, so its first inference may be slow
    PAUSED = 2  # a probe needs it alone; if no other replica is better, callers wait a moment
    EJECTED = 3


@dataclass(eq=False, slots=True)
class ReplicaCapacity:
    address: str
    limit: ConcurrencyLimit
    ejection: Ejection
    model_time: ModelTime | None = None  # made at the first caller's request
    engine: EngineLimit | None = None  # for a decoupled model, where tenants are set
    cap: MaxInflight | None = None  # where `max_inflight` is set; all versions share it
    present: bool = True  # the replica is up and has the model
    healthy: bool = True
    standby: Standby = Standby.NO  # as health has it
    load: int = 0  # batch items that count against the limit
    work: float = 0.0  # the same, each by its weight
    sequence_steps: int = 0  # later steps of sequences, which do not count against it
    inflight: int = 0
    streams: int = 0  # those in flight that have begun to respond
    closed_until: float = 0.0  # so that nothing joins the batch of a request that must be alone
    alone_inside: int = 0
    draining: bool = False  # such a request waits for an instance, so no other is let in
    last_granted: float = 0.0
    passed_over: int = 0  # for being slow, since it last got a request
    latency: LatencyEstimate = field(default_factory=LatencyEstimate)
    usual_weight: float = 1.0  # of recent calls
    _speed: float = 0.0
    _speed_at: float = 0.0
    # Sums over the calls that have ended since the last poll, and their means at that poll.
    _calls: int = 0
    _costs: int = 0
    _loads: int = 0
    _mean_cost: float = 1.0
    _mean_load: float = 0.0

    def serves(self, entry: QueueEntry) -> bool:
        allowed = entry.replicas is None or self.address in entry.replicas
        return self.present and allowed and (self.healthy or entry.probe)

    def standby_at(self, now: float) -> Standby:
        return Standby.EJECTED if now < self.ejection.until else self.standby

    def has_room(self, entry: QueueEntry, now: float) -> bool:
        if entry.probe:  # it must get past slow requests, to show that they are only slow
            return True
        # New sequences may be waiting in Triton for the very slot that this step would free.
        if entry.next_step:
            return self.sequence_steps < self.limit.value + DEFAULT_LIMIT
        if now < self.closed_until:
            return False
        if entry.alone:
            if self.alone_inside >= self.limit.model.instances:
                return False  # meanwhile the others gather behind it, for one batch
            # Several calls may be in one slow batch, while the other instances stand idle.
            instances, quiet = self.limit.model.instances, now > self.last_granted + _LONGEST_DRAIN
            self.draining = self.inflight >= instances and not (quiet and instances > 1)
            return not self.draining and self.standby is not Standby.PAUSED
        if self.draining:
            return False
        if self.load < self.limit.value:
            return True
        self.limit.was_reached = True
        return False

    def has_idle_instance(self, entry: QueueEntry) -> bool:
        """Whether the entry would wait behind nothing of this worker's."""
        limit = self.limit
        return not self.load or self.load + entry.cost <= limit.parallel or limit.side_by_side

    def is_contended(self) -> bool:
        """Whether a call that this worker holds back would leave more for the other workers."""
        if self.cap:
            return True
        limit = self.limit
        if self.engine and limit.side_by_side:
            return self.engine.value < DEFAULT_LIMIT
        load = self.model_time.load() if self.model_time else limit.workers.load
        return load >= limit.model.capacity and (limit.narrowed or not limit.side_by_side)

    def estimate(self, now: float) -> LatencyEstimate:
        self.latency.summarise(self.limit.ahead, self.inflight, now)
        return self.latency

    def speed(self, now: float) -> float:
        """The usual seconds for a lone request. 0 if that is not known, or is to be found anew."""
        if now - self._speed_at > _SPEED_LASTS or not self._speed:
            self._speed, self._speed_at = self._find_speed(now), now
        return self._speed

    def _find_speed(self, now: float) -> float:
        age = self.latency.age(now)
        due = self.passed_over > _RETRY_AFTER_REQUESTS or age > _RETRY_AFTER_SECONDS
        if age > 0 and due and not self.inflight:
            return 0.0
        usual = self.estimate(now).usual(self.limit.position(1))
        # Calls that have not come back show a slowdown sooner than those that have.
        waits = self.load and not self.limit.side_by_side and not self.streams
        return max(usual, now - self.latency.silent_since) if waits else usual

    def in_time(self, entry: QueueEntry, now: float) -> bool:
        """Whether the entry would be answered before its deadline, if it were sent now."""
        left = entry.deadline - now
        plenty = left > self.latency.bound * self.stretch(entry, self.load) + _MARGIN
        return plenty or left >= self.time_to_answer(entry, self.load, now)

    def time_to_answer(self, entry: QueueEntry, load: int, now: float) -> float:
        """The seconds that the entry needs if it is sent on top of `load`."""
        position = self.limit.position(min(load, self.limit.value - 1) + entry.cost)
        latency, stretch = self.estimate(now), self.stretch(entry, load)
        usual = latency.usual(position) * stretch
        # Where some calls take longer than its whole timeout, it may still be one of the others.
        spare = max(entry.deadline - entry.queued_at - usual, 0.0)
        return min(latency.slow(position) * stretch + _MARGIN, usual + spare / 2)

    def stretch(self, entry: QueueEntry, load: int) -> float:
        """How much longer the entry takes on top of `load` than if every weight were 1."""
        if entry.weight == 1 and self.work == self.load:
            return 1.0
        limit, own = self.limit, entry.weight
        inside = self.work / self.load if load and self.load else own
        if limit.model.mixes_requests:  # a batch is as slow as its costliest request
            own = max(own, inside)
        position = limit.position(min(load, limit.value - 1) + entry.cost)
        running = min(max(limit.model.capacity, entry.cost), position)
        waited = (position - running) * inside + limit.ahead * self.usual_weight
        return (running * own + waited) / (position + limit.ahead)

    def grant(self, entry: QueueEntry, now: float) -> bool:
        """Gives the entry a permit, unless `max_inflight` has none left for it."""
        if self.cap:
            starts = self.limit.model.sequence_slots > 0 and not entry.next_step
            keep_one_for_steps = starts and self.cap.size > 1
            if not self.cap.acquire(entry, entry.rank, reserve=keep_one_for_steps):
                return False
        if not self.load and not entry.probe and not self.limit.side_by_side:
            self.latency.resume(now)
        entry.stretch = self.stretch(entry, self.load)
        self._count(entry, 1)
        self.last_granted = entry.granted_at = now
        if entry.alone:
            self.alone_inside += 1
            self.closed_until = now + self.limit.model.batch_delay + _TAKEN_WITHIN
        self.passed_over = 0
        entry.address, entry.position = self.address, self.load
        entry.beside = self.limit.workers.load
        return True

    def stream_began(self, entry: QueueEntry) -> None:
        entry.streaming = True
        self.streams += 1
        if not self.limit.narrowed:
            self.limit.streams_running(self.streams)

    def record(self, entry: QueueEntry, answered_after: float, backlog: bool, now: float) -> None:
        position, limit, held = entry.position, self.limit, now - entry.granted_at
        busy = 1.0 if backlog or self.load > limit.value else self.load / limit.value
        self.latency.record(entry, answered_after, limit.position(position), busy, now)
        if backlog or limit.shows_rate(position):
            self.latency.was_under_load(entry.granted_at, now)
        limit.latest = held
        self.usual_weight += (entry.weight - self.usual_weight) / 32
        if limit.value < limit.two_batches:
            limit.recover()
        self._calls += 1
        self._costs += entry.cost
        self._loads += position + entry.beside

    def release(self, entry: QueueEntry) -> None:
        self._count(entry, -1)
        self.streams -= entry.streaming
        self.alone_inside -= entry.alone
        if self.engine:
            self.engine.ended(entry)
        if self.cap:
            self.cap.release(entry)

    def adapt(self, timing: Timing | None, now: float, shared: bool = False) -> None:
        """Takes in Triton's statistics since the last poll. `shared`: tenants take turns."""
        # Triton counts a call when it ends. So the load of ours that its figures show is not the
        # present one, but the one that those calls found when they were sent.
        if self._calls:
            self._mean_cost, self._mean_load = self._costs / self._calls, self._loads / self._calls
            self._calls = self._costs = self._loads = 0
        elif not self.load:
            self._mean_load = self.limit.workers.load
        if self.limit.model.decoupled:
            self.limit.adapt_to_streams(timing, self._mean_load, self.load, self.streams)
        if shared and self.limit.side_by_side:
            self._keep_queue_here(timing)
        else:
            self.limit.narrowed = False
        self.limit.adapt(timing, self._mean_load, self._mean_cost, now)

    def _keep_queue_here(self, timing: Timing | None) -> None:
        """What waits inside Triton is served in order of arrival, whatever its tenant's share."""
        limit = self.limit
        if self.engine:
            self.engine.adapt(limit.was_reached)
            limit.value, limit.narrowed = self.engine.value, self.engine.value < DEFAULT_LIMIT
        elif timing and not limit.model.decoupled:
            limit.narrow_for_sequences(timing, self.load)

    def _count(self, entry: QueueEntry, sign: int) -> None:
        self.inflight += sign
        if entry.next_step:
            self.sequence_steps += sign
        else:
            self.load += sign * entry.cost
            self.work = self.work + sign * entry.work if self.load else 0.0
