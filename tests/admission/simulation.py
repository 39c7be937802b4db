"""A model's queue in front of a simulated model, on a simulated clock."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.ejection import Ejection
from gateway.admission.entry import Priority, QueueEntry
from gateway.admission.limit import ConcurrencyLimit
from gateway.admission.model_queue import ModelQueue
from gateway.config.settings import Settings
from gateway.errors import Overloaded
from gateway.tensors.model import Model, Timing


@dataclass
class Caller:
    """Also the outcome that the queue completes."""

    sim: "Simulation"
    queue: ModelQueue
    entry: QueueEntry
    arrived: float
    then: object = None
    result: str | None = None
    ended: float = 0.0

    def done(self):
        return self.result is not None

    def set_result(self, _):
        self.sim.at(self.sim.now, self.sim.enqueue, self)

    def set_exception(self, _):
        self.end("shed")

    def end(self, result):
        if not self.done():
            self.result, self.ended = result, self.sim.now
            if self.then:
                self.sim.at(self.sim.now, self.then)


class Simulation:
    def __init__(self, seconds, batch=1, workers=1, cpu_wait=lambda: 0.0, **settings):
        self.settings = Settings(**settings)
        self.now, self.seconds, self.batch = 100.0, seconds, batch
        self.callers, self.rng = [], random.Random(1)
        self._events, self._order = [], itertools.count()
        self._waiting, self._busy, self._timings = deque(), False, []
        self.queues = []
        for _ in range(workers):
            queue = ModelQueue("m", lambda: self.now, cpu_wait)
            queue.capacities["a"] = self.capacity("a")
            self.queues.append(queue)
        self.at(self.now, self._report_statistics)

    def capacity(self, address):
        limit = ConcurrencyLimit(Model("m", "1", {}, {}, capacity=self.batch))
        return ReplicaCapacity(address, limit, Ejection(lambda: self.now))

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def offer(self, rate, seconds, **options):
        when = self.now
        while (when := when + self.rng.expovariate(rate)) < self.now + seconds:
            self.at(when, lambda: self.call(**options))

    def entry(self, deadline, priority=Priority.NORMAL, **more):
        return QueueEntry(self.settings, deadline, priority, **more)

    def keep_calling(self):
        self.call(timeout=60, then=self.keep_calling)

    def call(self, timeout=0.5, patience=None, priority=Priority.NORMAL, then=None):
        queue = self.rng.choice(self.queues)
        caller = Caller(self, queue, self.entry(self.now + timeout, priority), self.now, then)
        self.callers.append(caller)
        self.at(self.now + (patience or timeout), self._give_up, caller, bool(patience))
        try:
            if queue.try_enter(caller.entry):
                self.enqueue(caller)
            else:
                queue.wait(caller.entry, caller)
        except Overloaded:
            caller.end("shed")
        return caller

    def _give_up(self, caller, hung_up):
        caller.end("late")
        caller.queue.leave(caller.entry, hung_up)

    def enqueue(self, caller):
        self._waiting.append(caller)
        self._execute()

    def _execute(self):
        if self._waiting and not self._busy:
            self._busy = True
            batch = [self._waiting.popleft() for _ in range(min(self.batch, len(self._waiting)))]
            self.at(self.now + self.seconds, self._finish, batch, self.now)

    def _finish(self, batch, began):
        self._busy = False
        self._execute()
        for caller in batch:
            self._timings.append((began - caller.entry.granted_at, self.now - began))
            caller.end("served")
            caller.queue.release(caller.entry, self.now - caller.entry.granted_at)

    def _report_statistics(self):
        if self._timings:
            means = [sum(column) / len(column) for column in zip(*self._timings, strict=True)]
            for queue in self.queues:
                capacity = queue.capacities["a"]
                capacity.limit.adapt(Timing(*means), capacity.was_reached)
                capacity.was_reached = False
                queue.dispatch()
        self._timings = []
        self.at(self.now + 0.5, self._report_statistics)

    def goodput(self, over):
        """In the last `over` seconds, as a share of what the model can do."""
        served = [c for c in self.callers if c.result == "served" and c.ended > self.now - over]
        return len(served) / (over * self.batch / self.seconds)

    def share(self, result):
        return sum(caller.result == result for caller in self.callers) / len(self.callers)
