"""The real queues in front of simulated replicas, on a simulated clock."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass, field, replace

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.ejection import Ejection
from gateway.admission.entry import Priority, QueueEntry
from gateway.admission.limit import ConcurrencyLimit, OtherWorkers
from gateway.admission.model_queue import REVIEW_EVERY, TURNS_EVERY, ModelQueue
from gateway.config.settings import Settings
from gateway.errors import Overloaded
from gateway.runtime.shared_numbers import LocalNumbers
from gateway.tensors.model import Model
from gateway.triton.catalog import Counters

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
    """Also the outcome that the queue completes. One with no queue goes straight to Triton."""

    sim: "Simulation"
    queue: ModelQueue | None
    entry: QueueEntry
    arrived: float
    work: float = 1.0  # in times the model's usual seconds
    then: object = None
    result: str | None = None
    error: Overloaded | None = None
    ended: float = 0.0

    def done(self):
        return self.result is not None

    def set_result(self, _):
        self.sim.at(self.sim.now + TRANSIT, self.sim.replicas[self.entry.address].enqueue, self)

    def set_exception(self, error):
        self.error = error
        self.end("shed")

    def end(self, result):
        if not self.done():
            self.result, self.ended = result, self.sim.now
            if self.then:
                self.sim.at(self.sim.now, self.then)


@dataclass(eq=False)
class Replica:
    """Serves in order of arrival. A batch takes as long as its costliest request."""

    sim: "Simulation"
    slowness: float = 1.0
    busy: int = 0
    waiting: deque = field(default_factory=deque)
    counters: Counters = field(default_factory=Counters)

    def enqueue(self, caller):
        self.waiting.append((caller, self.sim.now))
        self._execute()

    def _execute(self):
        sim = self.sim
        while self.waiting and self.busy < sim.model.instances:
            self.busy += 1
            batch = [self.waiting.popleft() for _ in range(min(sim.batch, len(self.waiting)))]
            seconds = sim.seconds * self.slowness * max(caller.work for caller, _ in batch)
            sim.at(sim.now + seconds, self._finish, batch, sim.now)

    def _finish(self, batch, began):
        self.busy -= 1
        self._execute()
        now, past = self.sim.now, self.counters
        self.counters = Counters(
            requests=past.requests + len(batch),
            queue_ns=past.queue_ns + sum(began - since for _, since in batch) * 1e9,
            compute_ns=past.compute_ns + len(batch) * (now - began) * 1e9,
        )
        for caller, _ in batch:
            self.sim.at(now + TRANSIT, self._answer, caller)

    def _answer(self, caller):
        caller.end("served")
        if caller.queue:
            caller.queue.release(caller.entry, self.sim.now - caller.entry.granted_at)


@dataclass(eq=False)
class Engine(Replica):
    """Runs so many streams at once, and keeps the rest in a queue that Triton does not see."""

    slots: int = 1
    streams: bool = True  # or else each request has one response, at its end

    def enqueue(self, caller):
        self.counters = Counters(
            requests=self.counters.requests + 1, compute_ns=self.counters.compute_ns + 1e5
        )
        super().enqueue(caller)

    def _execute(self):
        sim = self.sim
        while self.waiting and self.busy < self.slots:
            caller, _ = self.waiting.popleft()
            if caller.done():  # it was cancelled
                sim.at(sim.now, caller.queue.release, caller.entry)
                continue
            self.busy += 1
            seconds = sim.seconds * caller.work
            sim.at(sim.now + (0.04 if self.streams else seconds), self._respond, caller)
            sim.at(sim.now + seconds, self._end, caller)

    def _respond(self, caller):
        entry = caller.entry
        entry.answered_after, entry.responded_again = self.sim.now - entry.granted_at, self.streams
        caller.end("served")
        caller.queue.capacities[entry.address].stream_began(entry)

    def _end(self, caller):
        self.busy -= 1
        self._execute()
        caller.queue.release(caller.entry, caller.entry.answered_after)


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
        **settings,
    ):
        """`replicas` has a letter for each, and `workers` are those of each gateway."""
        super().__init__()
        self.settings, self.rng = Settings(**settings), random.Random(seed)
        self.seconds, self.batch = seconds, batch
        self.model = Model("m", "1", {}, {}, batch, instances, batch * instances, batch > 1)
        self.replicas = {address: Replica(self) for address in replicas}
        if engine_slots:
            self.model = replace(self.model, decoupled=True)
            self.replicas = {address: Engine(self, slots=engine_slots) for address in replicas}
        self.callers, self.direct_callers = [], []
        self.gateways = [
            [self._worker(cpu_wait, LocalNumbers(row, blocks)) for row in range(workers)]
            for blocks in ({} for _ in range(gateways))
        ]
        self.queues = list(itertools.chain(*self.gateways))
        for queues in self.gateways:
            self.every(REPORT, self._share_loads, queues)

    def _worker(self, cpu_wait, numbers):
        queue = ModelQueue("m", lambda: self.now, cpu_wait, numbers)
        if self.settings.tenants:
            queue.share_among_tenants(self.model.key)
        self.every(TURNS_EVERY, lambda: queue.opens_soon and queue.dispatch())
        for address in self.replicas:
            limit, ejection = ConcurrencyLimit(self.model), Ejection(lambda: self.now)
            capacity = queue.capacities[address] = ReplicaCapacity(address, limit, ejection)
            capacity.adapt(None, self.now - POLL)
            self.at(self.now + self.rng.uniform(0, POLL), self._poll, queue, capacity, Counters())
        self.every(REVIEW_EVERY, queue.dispatch)
        return queue

    def _poll(self, queue, capacity, earlier):
        counters = self.replicas[capacity.address].counters
        capacity.adapt(counters.timing_since(earlier), self.now, queue.fair is not None)
        queue.dispatch()
        self.at(self.now + POLL, self._poll, queue, capacity, counters)

    def _share_loads(self, queues):
        for queue, address in itertools.product(queues, self.replicas):
            others = [other for other in queues if other is not queue]
            queue.capacities[address].limit.workers = OtherWorkers(
                sum(other.capacities[address].load for other in others),
                sum(bool(other.waiting) for other in others),
            )

    def entry(self, deadline, priority=Priority.NORMAL, **more):
        return QueueEntry(self.settings, deadline, priority, **more)

    def offer(self, rate, seconds, **options):
        when = self.now
        while (when := when + self.rng.expovariate(rate)) < self.now + seconds:
            self.at(when, lambda: self.call(**options))

    def keep_calling(self, callers=1, timeout=60, queue=None, **options):
        """Each caller stays with one worker, as its connection would."""

        def call(queue):
            def again():
                self.at(self.now + (caller.result != "served"), call, queue)  # after Retry-After

            caller = self.call(timeout, then=again, queue=queue, **options)

        for _ in range(callers):
            call(queue or self.rng.choice(self.queues))

    def keep_calling_directly(self, callers, seconds=1e9, address="a"):
        end = self.now + seconds

        def call():
            if self.now < end:
                caller = Caller(self, None, self.entry(1e9, address=address), self.now, then=call)
                self.direct_callers.append(caller)
                caller.set_result(None)

        for _ in range(callers):
            call()

    def call(
        self,
        timeout=0.5,
        patience=None,
        priority=Priority.NORMAL,
        then=None,
        work=1.0,
        queue=None,
        **entry,
    ):
        """`work` may be a function that draws it."""
        queue, entry = (
            queue or self.rng.choice(self.queues),
            self.entry(self.now + timeout, priority, **entry),
        )
        caller = Caller(self, queue, entry, self.now, work() if callable(work) else work, then)
        self.callers.append(caller)
        self.at(self.now + (patience or timeout), self._give_up, caller, bool(patience))
        try:
            if queue.try_enter(entry):
                caller.set_result(None)
            else:
                queue.wait(entry, caller)
        except Overloaded as error:
            caller.set_exception(error)
        return caller

    def _give_up(self, caller, hung_up):
        caller.end("late")
        caller.queue.leave(caller.entry, hung_up)

    def served(self, over, callers=None):
        """In the last `over` seconds."""
        callers = self.callers if callers is None else callers
        return sum(c.result == "served" and c.ended > self.now - over for c in callers)

    def goodput(self, over, callers=None):
        """In the last `over` seconds, as a share of what the model can do."""
        speed = sum(1 / replica.slowness for replica in self.replicas.values())
        return self.served(over, callers) / (over * speed * self.model.capacity / self.seconds)

    def share(self, result, callers=None):
        """Of the callers that have an outcome."""
        ended = [c for c in (self.callers if callers is None else callers) if c.done()]
        return sum(caller.result == result for caller in ended) / len(ended)
