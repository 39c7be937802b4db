"""A gate in front of a simulated model, on a simulated clock."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass

from gateway.admission.capacity import ReplicaCapacity
from gateway.admission.limit import ConcurrencyLimit
from gateway.admission.model_queue import ModelQueue
from gateway.admission.priority_queue import QueueEntry
from gateway.context import Priority
from gateway.errors import Overloaded
from gateway.tensors.model import Model, Timing


@dataclass
class Caller:
    """Also the outcome that the gate completes."""

    world: "World"
    gate: ModelQueue
    entry: QueueEntry
    arrived: float
    then: object = None
    result: str | None = None
    ended: float = 0.0

    def done(self):
        return self.result is not None

    def set_result(self, permit):
        self.world.at(self.world.now, self.world.enqueue, self, permit)

    def set_exception(self, _):
        self.end("shed")

    def end(self, result):
        if not self.done():
            self.result, self.ended = result, self.world.now
            if self.then:
                self.world.at(self.world.now, self.then)


class World:
    def __init__(self, seconds, batch=1, workers=1, **gate_options):
        self.now, self.seconds, self.batch = 100.0, seconds, batch
        self.callers, self.rng = [], random.Random(1)
        self._events, self._order = [], itertools.count()
        self._waiting, self._busy, self._timings = deque(), False, []
        self.gates = []
        for _ in range(workers):
            gate = ModelQueue("m", lambda: self.now, **{"max_queued": 4096, **gate_options})
            gate.capacities["a"] = ReplicaCapacity(
                "a", ConcurrencyLimit(Model("m", "1", {}, {}, capacity=batch))
            )
            self.gates.append(gate)
        self.at(self.now, self._report_statistics)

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

    def keep_calling(self):
        self.call(timeout=60, then=self.keep_calling)

    def call(self, timeout=0.5, patience=None, priority=Priority.NORMAL, then=None):
        gate = self.rng.choice(self.gates)
        caller = Caller(self, gate, QueueEntry(self.now + timeout, priority), self.now, then)
        self.callers.append(caller)
        self.at(self.now + (patience or timeout), self._give_up, caller, bool(patience))
        try:
            if permit := gate.try_enter(caller.entry):
                self.enqueue(caller, permit)
            else:
                gate.wait(caller.entry, caller)
        except Overloaded:
            caller.end("shed")
        return caller

    def _give_up(self, caller, hung_up):
        caller.end("late")
        caller.gate.leave(caller.entry, hung_up)

    def enqueue(self, caller, permit):
        self._waiting.append((caller, permit))
        self._execute()

    def _execute(self):
        if self._waiting and not self._busy:
            self._busy = True
            batch = [self._waiting.popleft() for _ in range(min(self.batch, len(self._waiting)))]
            self.at(self.now + self.seconds, self._finish, batch, self.now)

    def _finish(self, batch, began):
        self._busy = False
        self._execute()
        for caller, permit in batch:
            self._timings.append((began - permit.granted_at, self.now - began))
            caller.end("served")
            caller.gate.release(permit, self.now - permit.granted_at)

    def _report_statistics(self):
        if self._timings:
            means = [sum(column) / len(column) for column in zip(*self._timings, strict=True)]
            for gate in self.gates:
                capacity = gate.capacities["a"]
                capacity.limit.adapt(Timing(*means), capacity.was_reached)
                capacity.was_reached = False
                gate.dispatch()
        self._timings = []
        self.at(self.now + 0.5, self._report_statistics)

    def goodput(self, over):
        """In the last `over` seconds, as a share of what the model can do."""
        served = [c for c in self.callers if c.result == "served" and c.ended > self.now - over]
        return len(served) / (over * self.batch / self.seconds)

    def share(self, result):
        return sum(caller.result == result for caller in self.callers) / len(self.callers)
