"""Decides for one version of a model who waits, who is refused, and who shares a call to where.

It has no I/O and no clock. Its owner tells it what has happened and when, carries out the decisions
that it returns, and calls `tick` at `wake_at`. docs/architecture.md gives its invariants.
"""

import math
from collections.abc import Callable, Hashable
from operator import attrgetter

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.fair_queue import FairQueue
from gateway.admission.job import Decision, Job, Permit, Refusal
from gateway.admission.limit import ConcurrencyLimit
from gateway.admission.merging import Alike, Merging
from gateway.admission.piece_size import RecentTimeouts
from gateway.admission.placement import Replicas, place, time_to_answer
from gateway.admission.shares import Shares
from gateway.admission.shedding import Shedding
from gateway.admission.size_costs import SizeCosts
from gateway.admission.split_batch import SplitBatch
from gateway.errors import GatewayError
from gateway.runtime.shared_numbers import Numbers
from gateway.tensors.model import Model

# While jobs wait, the seconds between ticks. Some waits end with no call of this worker's ending,
# and under `max_inflight` the model stands idle until a freed permit is noticed.
_TICK, _TICK_WHEN_BLOCKED, _TICK_WHEN_CAPPED = 0.05, 0.005, 0.001
_REVIEW_PER_JOB = 0.00004  # a longer queue is reviewed less often, so the cost stays the same
_DEADLINE = attrgetter("deadline")

OnRelease = Callable[[Permit, ReplicaCapacity, float], None]  # is told of callers' calls


class Scheduler:
    def __init__(
        self, model: Model, numbers: Numbers, cpu_wait: Callable[[], float] = lambda: 0.0
    ) -> None:
        self.name, self.key = model.name, model.key
        self.replicas = Replicas()
        self.waiting = FairQueue()
        self.wake_at = math.inf
        self.on_release: OnRelease = lambda *_: None
        self._numbers = numbers
        self._merging = Merging()
        self._sizes = SizeCosts()
        self._timeouts = RecentTimeouts()
        self._shedding = Shedding(model.name, self.replicas, self.waiting, cpu_wait)
        self._decisions: list[Decision] = []
        self._held = 0  # jobs
        self._out_of_turn = False  # its next job gives way to a tenant in another worker
        self._short_of_room = False  # for a large reply; no other may pass it, or it would starve
        self._tick, self._review_at, self._released_at = _TICK, 0.0, 0.0

    @property
    def queued(self) -> int:
        """The jobs that wait, in the queue or held for their like."""
        return self.waiting.length + self._held

    def add_replica(self, address: str, model: Model) -> ReplicaCapacity:
        """Also for a known one, whose config may have changed."""
        if not (capacity := self.replicas.get(address)):
            capacity = ReplicaCapacity(address, ConcurrencyLimit(model), self._numbers)
        elif capacity.limit.model != model:
            capacity.limit = ConcurrencyLimit(model)
        return self.replicas.setdefault(address, capacity)

    def share_among_tenants(self) -> None:
        if not self.waiting.shares:
            self.waiting.share(Shares(self._numbers, self.key))

    def submit(self, job: Job, now: float) -> list[Decision]:
        # A free permit is normally one that no waiting job can use. But one that another worker
        # has freed may be unnoticed, and those who wait come first.
        if self.waiting.length and (self._out_of_turn or self.replicas.capped):
            self._dispatch(now)
        alike = None if job.merge_key is None else self._merging.add(job)
        self._measure(job, now, joins=alike is not None and len(alike.jobs) > 1)
        self._timeouts.note(job, now)
        if alike and self._may_hold(job, alike, now):
            self._hold(job, alike, now)
        elif not self._start(job, now, arriving=True):
            self._enqueue(job, now)
        return self._decided(now)

    def cancel(self, job: Job, now: float) -> None:
        """For a job that may still wait. If its deadline is yet to come, its caller has hung up."""
        hung_up = now < job.deadline and not job.piece
        self._remove(job, now - job.queued_at if hung_up else None)
        self._announce(now)

    def responded(self, permit: Permit, now: float) -> list[Decision]:
        """A stream has given its first response, so the limit may grow."""
        self.replicas[permit.address].stream_began(permit, now)
        self._dispatch(now)
        return self._decided(now)

    def release(self, permit: Permit, now: float) -> list[Decision]:
        lead, capacity = permit.lead, self.replicas[permit.address]
        self._released_at = permit.released_at = now
        permit.free_room()
        ran = permit.ran = capacity.release(permit, bool(self.waiting.length), now)
        if not lead.probe:
            self._sizes.record(permit, ran)
            self.waiting.correct(permit)
            self.on_release(permit, capacity, now)
        if lead.merge_key is not None:
            self._merging.call_ended(lead, now - permit.granted_at)
        self._let_go_due(now)
        if lead.alone:
            self._dispatch(now, but_alone=True)  # the others get every second turn
        self._dispatch(now)
        return self._decided(now)

    def tick(self, now: float) -> list[Decision]:
        """Call it at `wake_at`, and when the replicas have changed."""
        self._let_go_due(now)
        self._dispatch(now)
        self.wake_at = min(self._merging.held.values(), default=math.inf)
        return self._decided(now)

    def refusal(self, job: Job, now: float) -> GatewayError | None:
        """What would become of such a job if it found no free permit. It is not submitted."""
        self._measure(job, now)
        if refusal := self._shedding.on_arrival(job, self.queued, now):
            self._sizes.count(refused=True)
        return refusal

    def split(self, piece: Job, rows: int, now: float) -> SplitBatch:
        """For a batch of `rows`, whose full pieces are like `piece`. Raises if it is hopeless."""
        self._measure(piece, now)
        return SplitBatch(self._shedding, self._timeouts, piece, rows, now)

    def reserve(self, capacity: ReplicaCapacity, change: int, now: float) -> list[Decision]:
        """For a probe that must be alone. From 1 until -1, other jobs go elsewhere or wait."""
        capacity.reserve(change)
        return self.tick(now)

    def _measure(self, job: Job, now: float, joins: bool = False) -> None:
        """`joins`: it will probably share the call of a job that waits."""
        model, job.queued_at = job.model, now
        whole = max(model.max_batch, 1) if model.mixes_requests and not model.decoupled else 1
        job.cost = 0 if job.probe else whole if job.alone or whole == 1 else job.rows
        self._sizes.weigh(job, now)
        job.work = job.weight * (whole * job.rows / model.max_batch if joins else job.cost)

    def _may_hold(self, job: Job, alike: Alike, now: float) -> bool:
        if len(alike.jobs) > 1:
            return alike in self._merging.held
        # The other half of a failed call is about to come.
        return job.alone or (alike.calls > 0 and self.replicas.all_busy(job, now))

    def _hold(self, job: Job, alike: Alike, now: float) -> None:
        due = self._merging.hold(alike, job, self._shedding.max_wait(job), now)
        self._held, self.wake_at = self._held + 1, min(self.wake_at, due)
        if self.queued > job.settings.limits.max_queued_requests:
            self._enqueue_held(alike, now)
        while alike.full and alike in self._merging.held:
            self._let_go(alike, now)
            self._dispatch(now)

    def _let_go_due(self, now: float) -> None:
        for alike, due in list(self._merging.held.items()):
            busy = alike.calls and self.replicas.all_busy(next(iter(alike.jobs)), now)
            if due <= now or not busy:
                while alike in self._merging.held:
                    self._let_go(alike, now)

    def _let_go(self, alike: Alike, now: float) -> None:
        """Starts one call of held jobs. If others wait, the queue says whose turn it is."""
        if self.waiting.length or not self._start(min(alike.jobs, key=_DEADLINE), now, True):
            self._enqueue_held(alike, now)

    def _enqueue_held(self, alike: Alike, now: float) -> None:
        del self._merging.held[alike]
        self._held -= len(alike.jobs)
        for job in list(alike.jobs):
            self._enqueue(job, now)

    def _enqueue(self, job: Job, now: float) -> None:
        waiting = self.queued
        if refusal := self._shedding.on_arrival(job, waiting, now):
            return self._refuse(job, refusal)
        if waiting >= job.settings.limits.max_queued_requests and (
            shed := self.waiting.first_to_shed(job, now)
        ):
            self._refuse(shed, self._shedding.full(job, waiting, now))
        self.waiting.add(job)
        self._tick = max(min(self._shedding.max_wait(job) / 4, _TICK), _TICK_WHEN_CAPPED)
        return self._announce(now)

    def _dispatch(self, now: float, but_alone: bool = False) -> None:
        """Hands out the free permits, and refuses the jobs that can no longer be in time."""
        self._out_of_turn = self._short_of_room = False
        for capacity in self.replicas.values():
            capacity.draining = False
        if not self.waiting.length:
            return
        blocked = set[Hashable]()
        while not self._out_of_turn and (job := self.waiting.first(now, blocked)):
            if but_alone and job.alone:
                blocked.add(job.group)
            elif not self._settle(job, now):
                # A slow replica may have room for a job that has more time.
                other = self.waiting.jobs_like(job).most_patient(job)
                if other is job or len(self.replicas) < 2 or not self._settle(other, now):
                    blocked.add(job.group)
        if now >= self._review_at:
            self._review_at = now + max(self._tick / 2, _REVIEW_PER_JOB * self.waiting.length)
            for job, error in self._shedding.overdue(self._short_of_room, now):
                self._refuse(job, error)
        self._announce(now)

    def _settle(self, job: Job, now: float) -> bool:
        """Gives a queued job a permit or refuses it. False if it is to wait on."""
        if self._start(job, now):
            return True
        if not (candidates := self.replicas.candidates(job, now)):
            self._refuse(job, self.replicas.unavailable(self.name))
            return True
        # Until a call ends, nobody knows how far those in Triton have got.
        needed = time_to_answer(job, candidates, now, at_best=job.queued_at > self._released_at)
        if needed and now + needed > job.deadline and not job.committed:
            self._refuse(job, self._shedding.too_late(job, needed, 0, 0, now))
            return True
        return False

    def _start(self, job: Job, now: float, arriving: bool = False) -> bool:
        """Grants a permit, if there is one that would do the job any good."""
        candidates, needs_room = self.replicas.candidates(job, now), job.needs_room
        if not candidates or (needs_room and self._short_of_room):
            return False
        if self.waiting.is_ahead(job, now) and all(each.is_contended() for each in candidates):
            self._out_of_turn = True
            return False
        alike = None if needs_room else self._merging.of.get(job)
        by_rows = job.model.mixes_requests and not job.alone
        if alike and by_rows:
            job.cost = min(alike.rows, alike.max_rows)
        if not (capacity := place(job, candidates, now, arriving)):
            return False
        room = None
        if needs_room and not (room := job.reserve_room(now)):
            capacity.give_back(job)
            self._short_of_room = True
            return False
        jobs = alike.sharing_with(job, self.waiting) if alike else [job]
        if job.merge_key is not None:
            job.cost = sum([each.rows for each in jobs]) if by_rows else job.cost
            self._merging.call_began(job, now)
        self._grant(Permit(job, jobs, capacity.address, now, job.cost, room), capacity)
        return True

    def _grant(self, permit: Permit, capacity: ReplicaCapacity) -> None:
        lead, shares = permit.lead, self.waiting.shares
        if lead.group is not None:
            self.waiting.jobs_like(lead).count_turn(lead)
        for job in permit.jobs:
            self._remove(job)
            self._sizes.count(refused=False)
        capacity.grant(permit, shared=shares is not None)
        if shares and not lead.probe:
            shares.charge(permit)
        self._decisions.append(permit)

    def _refuse(self, job: Job, error: GatewayError) -> None:
        self._remove(job)
        self._sizes.count(refused=True)
        self._decisions.append(Refusal(job, error))

    def _remove(self, job: Job, hung_up_after: float | None = None) -> None:
        if job.group is not None:
            self.waiting.remove(job, hung_up_after)
        elif self._merging.of.get(job) in self._merging.held:
            self._held -= 1
        self._merging.remove(job)

    def _decided(self, now: float) -> list[Decision]:
        if self.waiting.length:
            blocked = self._out_of_turn or self._short_of_room or self.replicas.opens_soon
            pause = min(_TICK_WHEN_BLOCKED, self._tick) if blocked else self._tick
            pause = _TICK_WHEN_CAPPED if self.replicas.capped else pause
            self.wake_at = min(self.wake_at, now + pause)
        decisions, self._decisions = self._decisions, []
        return decisions

    def _announce(self, now: float) -> None:
        """Tells the other workers who waits here: for a turn, and under `max_inflight`."""
        self.waiting.announce(now)
        for capacity in self.replicas.values():
            if capacity.cap:
                elsewhere = set[Hashable]()
                while (first := self.waiting.first(now, elsewhere)) and not capacity.serves(first):
                    elsewhere.add(first.group)
                if first and capacity.has_room(first, now) and not self._out_of_turn:
                    capacity.cap.announce(first.rank, self.waiting.length, now)
                else:
                    capacity.cap.announce(0, 0, now)
