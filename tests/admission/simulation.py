"""The real schedulers in front of simulated replicas, on a simulated clock."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field, replace

from gateway.admission.job import Job, Permit
from gateway.admission.limit import OtherWorkers
from gateway.admission.priority import Priority
from gateway.admission.scheduler import Scheduler
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.tensors.model import Model
from gateway.triton.catalog import Counters
from tests.support.shared import LocalNumbers

POLL, REPORT = 0.5, 0.1  # how often a worker reads Triton's statistics, and its fellows' loads
TRANSIT = 0.0005  # each way


class Clock:
    def __init__(self):
        self.now = 100.0
        self._events, self._order = [], itertools.count()

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def every(self, seconds, action, *arguments):
        action(*arguments)
        self.at(self.now + seconds, self.every, seconds, action, *arguments)

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end


@dataclass(eq=False)
class Caller:
    """One with no worker goes straight to Triton."""

    sim: "Simulation"
    worker: "Worker | None"
    job: Job
    arrived: float
    work: float = 1.0  # in times the model's usual seconds
    then: object = None
    result: str | None = None
    error: GatewayError | None = None
    permit: Permit | None = None
    ended: float = 0.0

    def done(self):
        return self.result is not None

    def end(self, result):
        if not self.done():
            self.result, self.ended = result, self.sim.now
            if self.then:
                self.sim.at(self.sim.now, self.then)


@dataclass(eq=False)
class Call:
    callers: list[Caller]
    worker: "Worker | None" = None
    permit: Permit | None = None


class Worker:
    """Drives a scheduler as the dispatcher does, and checks its invariants on the way."""

    def __init__(self, sim, scheduler):
        self.sim, self.scheduler, self.replicas = sim, scheduler, scheduler.replicas
        self.undecided, self.permits, self._timer_at = {}, set(), math.inf

    def submit(self, caller):
        self.undecided[caller.job] = caller
        self.carry_out(self.scheduler.submit(caller.job, self.sim.now))

    def cancel(self, caller):
        if self.undecided.pop(caller.job, None):
            self.scheduler.cancel(caller.job, self.sim.now)

    def release(self, permit):
        self.permits.remove(permit)
        self.carry_out(self.scheduler.release(permit, self.sim.now))

    def tick(self):
        self.carry_out(self.scheduler.tick(self.sim.now))

    def carry_out(self, decisions):
        """`pop` fails for a job that is decided twice, or after it was cancelled."""
        for decision in decisions:
            if isinstance(decision, Permit):
                self._send(decision, [self.undecided.pop(job) for job in decision.jobs])
            else:
                caller = self.undecided.pop(decision.job)
                caller.error = decision.error
                caller.end("shed")
        assert self.scheduler.queued == len(self.undecided)
        assert sum(each.inflight for each in self.replicas.values()) == len(self.permits)
        assert self.scheduler.wake_at < math.inf or not self.undecided
        if (at := self.scheduler.wake_at) < self._timer_at:
            self._timer_at = at
            self.sim.at(max(at, self.sim.now), self._on_timer, at)

    def _on_timer(self, at):
        if at == self._timer_at:
            self._timer_at = math.inf
            self.tick()

    def _send(self, permit, callers):
        if len(jobs := permit.jobs) > 1:
            assert len({(j.merge_key, j.priority, j.replicas, j.alone) for j in jobs}) == 1
            assert jobs[0].merge_key and sum(job.rows for job in jobs) <= self.sim.model.max_batch
        assert all(permit.address in (job.replicas or [permit.address]) for job in jobs)
        self.permits.add(permit)
        for caller in callers:
            caller.permit = permit
        self.sim.send(Call(callers, self, permit), permit.address)


@dataclass(eq=False)
class Replica:
    """Serves in order of arrival. A batch takes as long as its costliest request."""

    sim: "Simulation"
    slowness: float = 1.0
    busy: int = 0
    waiting: deque = field(default_factory=deque)
    counters: Counters = field(default_factory=Counters)

    def enqueue(self, call):
        self.waiting.append((call, self.sim.now))
        self._execute()

    def _execute(self):
        sim = self.sim
        while self.waiting and self.busy < sim.model.instances:
            self.busy += 1
            batch = [self.waiting.popleft()]
            room = sim.batch * sim.model.mixes_requests - len(batch[0][0].callers)
            while self.waiting and (room := room - len(self.waiting[0][0].callers)) >= 0:
                batch.append(self.waiting.popleft())
            work = max(caller.work for call, _ in batch for caller in call.callers)
            sim.at(sim.now + sim.seconds * self.slowness * work, self._finish, batch, sim.now)

    def _finish(self, batch, began):
        self.busy -= 1
        self._execute()
        now, past = self.sim.now, self.counters
        self.counters = Counters(
            requests=past.requests + len(batch),
            queue_ns=past.queue_ns + sum(began - since for _, since in batch) * 1e9,
            compute_ns=past.compute_ns + len(batch) * (now - began) * 1e9,
        )
        for call, _ in batch:
            self.sim.at(now + TRANSIT, self._answer, call)

    def _answer(self, call):
        for caller in call.callers:
            caller.end("served")
        if call.worker:
            call.permit.answered_after = self.sim.now - call.permit.granted_at
            call.worker.release(call.permit)


@dataclass(eq=False)
class Engine(Replica):
    """Runs so many streams at once, and keeps the rest in a queue that Triton does not see."""

    slots: int = 1
    streams: bool = True  # or else each request has one response, at its end

    def enqueue(self, call):
        self.counters = Counters(
            requests=self.counters.requests + 1, compute_ns=self.counters.compute_ns + 1e5
        )
        super().enqueue(call)

    def _execute(self):
        sim = self.sim
        while self.waiting and self.busy < self.slots:
            (caller,) = self.waiting.popleft()[0].callers
            if caller.done():  # it was cancelled
                sim.at(sim.now, caller.worker.release, caller.permit)
                continue
            self.busy += 1
            seconds = sim.seconds * caller.work
            sim.at(sim.now + (0.04 if self.streams else seconds), self._respond, caller)
            sim.at(sim.now + seconds, self._end, caller)

    def _respond(self, caller):
        permit, now = caller.permit, self.sim.now
        permit.answered_after, permit.responded_again = now - permit.granted_at, self.streams
        caller.end("served")
        caller.worker.carry_out(caller.worker.scheduler.responded(permit, now))

    def _end(self, caller):
        self.busy -= 1
        self._execute()
        caller.worker.release(caller.permit)


class Simulation(Clock):
    def __init__(
        self,
        seconds,
        batch=1,
        workers=1,
        gateways=1,
        instances=1,
        replicas="a",
        seed=1,
        cpu_wait=lambda: 0.0,
        engine_slots=0,
        loops=False,
        **settings,
    ):
        """`replicas` has a letter for each, and `workers` are those of each gateway.

        A model that `loops` has no dynamic batching, so only a merged call fills its batch.
        """
        super().__init__()
        self.settings, self.rng = Settings(**settings), random.Random(seed)
        self.seconds, self.batch = seconds, batch
        self.model = Model("m", "1", {}, {}, batch, instances, batch * instances, batch > 1)
        if loops:
            self.model = replace(self.model, capacity=instances, mixes_requests=False)
        self.replicas = {address: Replica(self) for address in replicas}
        if engine_slots:
            self.model = replace(self.model, decoupled=True)
            self.replicas = {address: Engine(self, slots=engine_slots) for address in replicas}
        self.callers, self.direct_callers = [], []
        self.gateways = [
            [self._worker(cpu_wait, LocalNumbers(row, blocks)) for row in range(workers)]
            for blocks in ({} for _ in range(gateways))
        ]
        self.workers = list(itertools.chain(*self.gateways))
        for each in self.gateways:
            self.every(REPORT, self._share_loads, each)

    def _worker(self, cpu_wait, numbers):
        worker = Worker(self, Scheduler(self.model, numbers, cpu_wait))
        if self.settings.tenants:
            worker.scheduler.share_among_tenants()
        for address in self.replicas:
            capacity = worker.scheduler.add_replica(address, self.model)
            capacity.adapt(None, self.now - POLL)
            self.at(self.now + self.rng.uniform(0, POLL), self._poll, worker, capacity, Counters())
        return worker

    def _poll(self, worker, capacity, earlier):
        counters = self.replicas[capacity.address].counters
        capacity.adapt(counters.timing_since(earlier), self.now, bool(self.settings.tenants))
        worker.tick()
        self.at(self.now + POLL, self._poll, worker, capacity, counters)

    def _share_loads(self, workers):
        for worker, address in itertools.product(workers, self.replicas):
            others = [other for other in workers if other is not worker]
            worker.replicas[address].limit.workers = OtherWorkers(
                sum(other.replicas[address].load for other in others),
                sum(bool(other.scheduler.waiting.length) for other in others),
            )

    def send(self, call, address):
        self.at(self.now + TRANSIT, self.replicas[address].enqueue, call)

    def job(self, timeout, priority=Priority.NORMAL, **more):
        return Job(self.settings, self.model, self.now + timeout, priority, **more)

    def offer(self, rate, seconds, **options):
        when = self.now
        while (when := when + self.rng.expovariate(rate)) < self.now + seconds:
            self.at(when, lambda: self.call(**options))

    def keep_calling(self, callers=1, timeout=60, worker=None, **options):
        """Each caller stays with one worker, as its connection would."""

        def call(worker):
            def again():
                self.at(self.now + (caller.result != "served"), call, worker)  # after Retry-After

            caller = self.call(timeout, then=again, worker=worker, **options)

        for _ in range(callers):
            call(worker or self.rng.choice(self.workers))

    def keep_calling_directly(self, callers, seconds=1e9, address="a"):
        end = self.now + seconds

        def call():
            if self.now < end:
                caller = Caller(self, None, self.job(1e9), self.now, then=call)
                self.direct_callers.append(caller)
                self.send(Call([caller]), address)

        for _ in range(callers):
            call()

    def call(
        self,
        timeout=0.5,
        patience=None,
        priority=Priority.NORMAL,
        then=None,
        work=1.0,
        worker=None,
        **more,
    ):
        """`work` may be a function that draws it."""
        worker, job = worker or self.rng.choice(self.workers), self.job(timeout, priority, **more)
        caller = Caller(self, worker, job, self.now, work() if callable(work) else work, then)
        self.callers.append(caller)
        self.at(self.now + (patience or timeout), self._give_up, caller)
        worker.submit(caller)
        return caller

    def _give_up(self, caller):
        caller.end("late")
        caller.worker.cancel(caller)

    def served(self, over, callers=None):
        """In the last `over` seconds."""
        callers = self.callers if callers is None else callers
        return sum(c.result == "served" and c.ended > self.now - over for c in callers)

    def goodput(self, over, callers=None):
        """In the last `over` seconds, as a share of what the model can do."""
        speed = sum(1 / replica.slowness for replica in self.replicas.values())
        return self.served(over, callers) / (
            over * speed * self.batch * self.model.instances / self.seconds
        )

    def share(self, result, callers=None):
        """Of the callers that have an outcome."""
        ended = [c for c in (self.callers if callers is None else callers) if c.done()]
        return sum(caller.result == result for caller in ended) / len(ended)
