"""How much of one model's work one replica has, and whether it can take more."""

import enum
from dataclasses import dataclass, field

from gateway.admission.ejection import Ejection
from gateway.admission.engine_limit import EngineLimit
from gateway.admission.job import Job, Permit
from gateway.admission.latency import LatencyEstimate
from gateway.admission.limit import DEFAULT_LIMIT, ConcurrencyLimit
from gateway.admission.max_inflight import MaxInflight
from gateway.admission.model_time import ModelTime
from gateway.runtime.shared_numbers import Numbers
from gateway.tensors.model import Timing

_MARGIN = 0.01  # seconds; an answer that comes just too late wastes the model's time
_LONGEST_PAUSE = 3.0  # that a job waits for a probe
_TAKEN_WITHIN, _LONGEST_DRAIN = 0.01, 0.25  # for a request that must be alone
# A slow replica is tried again with one request, which may miss its deadline. So that is rare.
_TRIED_AGAIN_AFTER = 200  # requests


class Standby(enum.IntEnum):
    """Requests go to the replicas with the lowest value. The others stand by."""

    NO = 0
    COLD = 1  # its first probe has not ended, so its first inference may be slow
    PAUSED = 2  # for a probe; if no other replica is better, callers wait a moment
    EJECTED = 3


@dataclass(eq=False, slots=True)
class ReplicaCapacity:
    address: str
    limit: ConcurrencyLimit
    numbers: Numbers
    ejection: Ejection = field(default_factory=Ejection)
    model_time: ModelTime | None = None  # made at the first caller's request
    engine: EngineLimit | None = None  # for a decoupled model, where tenants are set
    cap: MaxInflight | None = None  # where `max_inflight` is set; all versions share it
    present: bool = True  # the replica is up and has the model
    fault: str = ""  # what health says is wrong with it
    advised: Standby = Standby.NO  # by health
    reservations: int = 0  # of probes that must be alone
    standby: Standby = Standby.NO  # follows from those two
    load: int = 0  # batch items that count against the limit
    work: float = 0.0  # the same, each by its weight
    sequence_steps: int = 0  # later steps of sequences, which do not count against it
    inflight: int = 0  # calls
    jobs: int = 0  # in those
    granted: int = 0  # calls so far
    streams: int = 0  # those in flight that have begun to respond
    closed_until: float = 0.0  # so that nothing joins the batch of a request that must be alone
    alone_inside: int = 0
    long_inside: int = 0
    draining: bool = False  # such a request waits for an instance, so no other is let in
    last_granted: float = 0.0
    passed_over: int = 0  # for being slow, since it last got a request
    latency: LatencyEstimate = field(default_factory=LatencyEstimate)
    # Sums over the calls that have ended since the last poll, and their means at that poll.
    _calls: int = 0
    _costs: int = 0
    _loads: int = 0
    _mean_cost: float = 1.0
    _mean_load: float = 0.0

    def serves(self, job: Job) -> bool:
        allowed = job.replicas is None or self.address in job.replicas
        return self.present and allowed and (not self.fault or job.probe)

    def reserve(self, change: int) -> None:
        self.reservations += change
        self.standby = Standby.PAUSED if self.reservations else self.advised

    @property
    def has_callers(self) -> bool:
        return bool(self.load or self.sequence_steps)

    def standby_at(self, now: float) -> Standby:
        return Standby.EJECTED if now < self.ejection.until else self.standby

    def pauses(self, job: Job, now: float) -> bool:
        """A sequence whose next step was held back could idle out in Triton."""
        waits = not (job.probe or job.next_step) and now < job.queued_at + _LONGEST_PAUSE
        return waits and self.standby is Standby.PAUSED

    def has_room(self, job: Job, now: float) -> bool:
        if job.probe:  # it must get past slow requests, to show that they are only slow
            return True
        # New sequences may be waiting in Triton for the very slot that this step would free.
        if job.next_step:
            return self.sequence_steps < self.limit.value + DEFAULT_LIMIT
        if now < self.closed_until or (self.standby and self.pauses(job, now)):
            return False
        if job.alone and self.alone_inside >= self.limit.model.instances:
            return False  # meanwhile the others gather behind it, for one batch
        if job.alone and self.limit.model.mixes_requests:
            # Several calls may be in one slow batch, while the other instances stand idle.
            instances, quiet = self.limit.model.instances, now > self.last_granted + _LONGEST_DRAIN
            self.draining = self.inflight >= instances and not (quiet and instances > 1)
            return not self.draining
        if self.draining:
            return False
        if job.long and self.long_inside >= self.limit.model.instances:
            return False  # inside Triton it would only make the cheap jobs wait twice as long
        if self.load < self.limit.value:
            return True
        self.limit.was_reached = True
        return False

    def has_idle_instance(self, job: Job) -> bool:
        """Whether the job would wait behind nothing of this worker's."""
        limit = self.limit
        return not self.load or self.load + job.cost <= limit.parallel or limit.side_by_side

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
        if (
            self.passed_over > _TRIED_AGAIN_AFTER
            and self.latency.expired(now)
            and not self.inflight
        ):
            return 0.0
        usual = self.estimate(now).usual(self.limit.position(1))
        # Calls that have not come back show a slowdown sooner than those that have.
        waits = self.load and not self.limit.side_by_side and not self.streams
        return max(usual, now - self.latency.silent_since) if waits else usual

    def in_time(self, job: Job, now: float) -> bool:
        """Whether the job would be answered before its deadline, if it were sent now."""
        left = job.deadline - now
        plenty = left > self.latency.bound * self.stretch(job, self.load) + _MARGIN
        return plenty or left >= self.time_to_answer(job, self.load, now)

    def time_to_answer(self, job: Job, load: int, now: float) -> float:
        """The seconds that the job needs if it is sent on top of `load`."""
        position = self.limit.position(min(load, self.limit.value - 1) + job.cost)
        latency, stretch = self.estimate(now), self.stretch(job, load)
        usual = latency.usual(position) * stretch
        # Where some calls take longer than its whole timeout, it may still be one of the others.
        spare = max(job.deadline - job.queued_at - usual, 0.0)
        return min(latency.slow(position) * stretch + _MARGIN, usual + spare / 2)

    def stretch(self, job: Job, load: int) -> float:
        """How much longer the job takes on top of `load` than if every weight were 1."""
        if job.weight == 1 and self.work == self.load:
            return 1.0
        limit, own = self.limit, job.weight
        inside = self.work / self.load if load and self.load else own
        if limit.model.mixes_requests:  # a batch is as slow as its costliest request
            own = max(own, inside)
        position = limit.position(min(load, limit.value - 1) + job.cost)
        running = min(max(limit.model.capacity, job.cost), position)
        waited = (position - running + limit.ahead) * inside
        return (running * own + waited) / (position + limit.ahead)

    def take(self, job: Job, now: float) -> bool:
        """False if `max_inflight` has no slot left for the job. `grant` or `give_back` follows."""
        if not self.cap:
            return True
        starts = self.limit.model.sequence_slots > 0 and not job.next_step
        keep_one = (starts or job.shadow) and self.cap.size > 1  # for a step, or for a caller
        return self.cap.acquire(job, job.rank, now, reserve=keep_one)

    def give_back(self, job: Job) -> None:
        if self.cap:
            self.cap.release(job)

    def grant(self, permit: Permit, shared: bool) -> None:
        """`shared`: tenants take turns."""
        job, model, now = permit.lead, self.limit.model, permit.granted_at
        if not self.load and not job.probe and not self.limit.side_by_side:
            self.latency.resume(now)
        permit.stretch = self.stretch(job, self.load)
        permit.first_in_line = self.inflight == self.streams
        self.granted += 1
        self._count(permit, 1)
        self.last_granted, self.passed_over = now, 0
        permit.position, permit.beside = self.load, self.limit.workers.load
        if job.alone and model.mixes_requests:
            self.closed_until = now + model.batch_delay + _TAKEN_WITHIN
        if job.probe:
            return
        self.model_time = self.model_time or ModelTime(self.numbers, self.address, model.key)
        self.model_time.begin(permit)
        if shared and model.decoupled and not model.sequence_slots:
            self.engine = self.engine or EngineLimit()
            self.engine.sent(permit)

    def stream_began(self, permit: Permit, now: float) -> None:
        if not permit.lead.probe:
            self.ejection.succeeded(now)
        permit.streaming = True
        self.streams += 1
        if not self.limit.narrowed:
            self.limit.streams_running(self.streams)

    def release(self, permit: Permit, backlog: bool, now: float) -> float:
        """Learns from the call. Returns the seconds for which it ran, without its waits."""
        ran, limit = 0.0, self.limit
        if self.model_time and not permit.lead.probe:
            if permit.answered_after is not None:
                self._record(permit, permit.answered_after, backlog, now)
            is_engine = limit.side_by_side and limit.model.decoupled
            ran, permit.seconds = self.model_time.end(permit, limit.model, is_engine, now)
            if is_engine and self.engine:
                permit.seconds = max(permit.seconds - self.engine.waited(permit), 0.0)
        self._count(permit, -1)
        self.streams -= permit.streaming
        if not self.alone_inside:
            self.closed_until = 0.0
        if self.engine:
            self.engine.ended(permit)
        self.give_back(permit.lead)
        return ran

    def _record(self, permit: Permit, answered_after: float, backlog: bool, now: float) -> None:
        position, limit = permit.position, self.limit
        if not permit.streaming:
            self.ejection.succeeded(now)
        busy = 1.0 if backlog or self.load > limit.value else self.load / limit.value
        self.latency.record(permit, answered_after, limit.position(position), busy, now)
        if backlog or limit.shows_rate(position):
            self.latency.was_under_load(permit.granted_at, now)
        limit.latest = now - permit.granted_at
        self._calls += 1
        self._costs += permit.cost
        self._loads += position + permit.beside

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

    def _count(self, permit: Permit, sign: int) -> None:
        self.inflight += sign
        self.jobs += sign * len(permit.jobs)
        self.alone_inside += sign * permit.lead.alone
        self.long_inside += sign * permit.lead.long
        if permit.lead.next_step:
            self.sequence_steps += sign
        else:
            self.load += sign * permit.cost
            self.work = self.work + sign * permit.work if self.load else 0.0
