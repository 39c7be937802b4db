"""The real health rules in front of simulated replicas and callers, on a simulated clock."""

import copy
import heapq
import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from gateway.admission.capacity import Standby
from gateway.admission.ejection import Ejection
from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.health.advice import routing_advice
from gateway.health.batch_group import LONGEST_PAUSE
from gateway.health.evaluator import Circumstances, HealthEvaluator
from gateway.health.probes import Outcome, ProbeResult, split_sample
from gateway.health.snapshot import HealthSnapshot
from gateway.routing.observations import Observations
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Request, Tensor
from gateway.triton.catalog import Catalog, Counters

TICK, POLL = 0.1, 0.5
REQUEST = Request([Tensor("X", "FP32", (1, 64), [bytes(256)])])
ACCEPTS = {
    "anything": lambda kind, shapes: True,
    "ones": lambda kind, shapes: kind == "ones",
    "callers' shapes": lambda kind, shapes: bool(shapes),
    "nothing": lambda kind, shapes: False,
}


@dataclass(eq=False)
class Call:
    seconds: float
    bad: bool = False
    order: object = None  # of a probe
    direct: bool = False  # from another client of Triton's
    arrived: float = 0.0
    sent_at: float = 0.0
    compared: tuple = ()


@dataclass(eq=False)
class Replica:
    address: str
    up: bool = True
    problem: str = ""
    epoch: int = 1
    polled_at: float = 0.0
    frozen_since: None = None
    catalog: Catalog = field(default_factory=Catalog)

    reserved: bool = False
    hung: bool = False
    poisoned: bool = False
    warm_up: float = 0.0  # what its next execution takes besides
    counters: Counters = field(default_factory=Counters)
    queue: deque = field(default_factory=deque)
    batches: list = field(default_factory=list)
    seen: Observations = field(default_factory=Observations)
    ejection: Ejection = None

    def calls(self):
        return [*self.queue, *itertools.chain(*self.batches)]


class Simulation:
    def __init__(self, replicas=1, instances=1, batch=1, accepts="anything", seed=0, **settings):
        self.now, self.rng, self.accepts = 1000.0, random.Random(seed), ACCEPTS[accepts]
        self.raises = lambda batch: False
        self.hangs_on = lambda kind, shapes: False
        inputs = {"X": TensorSpec("X", "FP32", (-1,), batched=True)}
        self.model = Model("m", "1", inputs, {}, batch, instances, batch * instances, batch > 1)
        self.replicas = [Replica(f"r{index}") for index in range(replicas)]
        self.evaluator = HealthEvaluator(LiveSettings(Settings(**settings)), HealthSnapshot())
        self.outcomes, self.samples_sent = Counter(), []
        self.ever_down, self.ever_ejected, self.restarts_due = set(), set(), set()
        self._health, self._paused, self.pauses = {}, [], 0
        self._events, self._order = [], itertools.count()
        for replica in self.replicas:
            replica.catalog.change_models({self.model.key: self.model})
            replica.ejection = Ejection()
        self._poll()
        self._tick({})

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def run(self, seconds, until=lambda: False):
        """Returns the seconds after which `until` held, or None."""
        began = self.now
        while self._events[0][0] <= began + seconds:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            if action == self._tick and until():
                return self.now - began
        self.now = began + seconds

    def health(self, index=0):
        return self.evaluator.snapshot.replicas[f"r{index}"].models[self.model.key]

    def ready(self):
        return not self.evaluator.snapshot.not_ready

    # Callers, and a worker's choice of replica.

    def offer(self, rate, seconds, takes=0.01, **kind):
        when = self.now
        while (when := when + self.rng.expovariate(rate)) < self.now + seconds:
            self.at(when, self.call, Call(takes, arrived=when, **kind))

    def call(self, call, but=None):
        if call.direct:
            return self._send(self.replicas[0], call)
        best = self._best(but)
        if not best:
            return self._end(call, "unavailable")
        standby = self._standby(best[0])
        if standby is Standby.PAUSED and self.now - call.arrived < 3:
            return self._paused.append((call, but))
        self._send(min(best, key=lambda each: (len(each.calls()), self.rng.random())), call)

    def _best(self, but=None):
        def standby(replica):
            if self.now < replica.ejection.until:
                return Standby.EJECTED
            return self._standby(replica)

        unhealthy = {each.address for each in self.replicas if self._advice(each).fault}
        able = [r for r in self.replicas if r.up and r is not but and r.address not in unhealthy]
        able = (but and [each for each in able if not each.ejection.failing]) or able
        return [each for each in able if standby(each) == min(map(standby, able))]

    def _advice(self, replica):
        return routing_advice(self.model, self._health.get(replica.address))

    def _standby(self, replica):
        return Standby.PAUSED if replica.reserved else self._advice(replica).standby

    def _end(self, call, outcome):
        self.outcomes["bad input" if call.bad else outcome] += 1

    # Triton.

    def _send(self, replica, call):
        call.sent_at = self.now
        replica.queue.append(call)
        self._execute(replica)

    def _execute(self, replica):
        while replica.queue and len(replica.batches) < self.model.instances:
            size = min(self.model.max_batch, len(replica.queue))
            replica.batches.append(batch := [replica.queue.popleft() for _ in range(size)])
            probes = [split_sample(call.order.sample) for call in batch if call.order]
            replica.hung |= any(self.hangs_on(*sample) for sample in probes)
            if replica.warm_up and len(probes) < size:
                self.outcomes["met a cold replica"] += 1
            bad, refused = any(c.bad for c in batch), not all(self.accepts(*s) for s in probes)
            blame = (
                "poison"
                if replica.poisoned or self.raises(batch)
                else "bad caller"
                if bad
                else refused and "probe"
            )
            seconds = 0.002 if blame else max(call.seconds for call in batch) + replica.warm_up
            replica.warm_up *= bool(blame)
            self.at(self.now + seconds, self._finish, replica, batch, blame, self.now)

    def _finish(self, replica, batch, blame, began):
        if not any(batch is running for running in replica.batches):
            return  # Triton was restarted
        if replica.hung:
            return self.at(self.now + 0.2, self._finish, replica, batch, blame, began)
        replica.batches = [running for running in replica.batches if running is not batch]
        old, size = replica.counters, len(batch)
        if blame:
            replica.counters = old._replace(failures=old.failures + size)
        else:
            queued = sum(began - call.sent_at for call in batch)
            replica.counters = Counters(
                old.executions + 1,
                old.failures,
                old.requests + size,
                old.queue_ns + int(queued * 1e9),
                old.compute_ns + int((self.now - began) * size * 1e9),
            )
        self._execute(replica)
        for call in batch:
            if not (blame or call.direct):
                replica.seen.responded_at = self.now
            if call.order:
                outcome = Outcome.REFUSED if blame else Outcome.PASSED
                self._probe_ended(call, ProbeResult(outcome, self.now - call.sent_at, str(blame)))
            elif not call.direct:
                self._answer(replica, call, blame)

    def restart(self, index=0, away=2.0, warm_up=0.0, cured=True):
        replica = self.replicas[index]
        lost, replica.queue, replica.batches, replica.up = replica.calls(), deque(), [], False
        for call in lost:
            if call.order:
                self._probe_ended(call, ProbeResult(Outcome.LOST, error="lost"))
        self.run(away)
        replica.counters, replica.seen = Counters(), Observations()
        replica.catalog.change_counters({self.model.key: replica.counters}, self.now)
        replica.hung, replica.poisoned = False, replica.poisoned and not cured
        replica.up, replica.epoch, replica.warm_up = True, replica.epoch + 1, warm_up
        replica.ejection = Ejection()

    # What the router does with an answer.

    def _answer(self, replica, call, blame):
        if call.compared:
            suspect, comparison = call.compared
            if suspect.ejection.compared(comparison, not blame, self.now):
                self.ever_ejected.add(suspect.address)
        if not blame:
            replica.seen.record_served(self.model, REQUEST, 60, self.now)
            replica.ejection.succeeded(self.now)
            return self._end(call, "served")
        replica.seen.failed, replica.seen.failed_at = replica.seen.failed + 1, self.now
        others = not call.compared and self._best(but=replica)
        if comparison := others and replica.ejection.failed(call.sent_at, self.now):
            call.compared = replica, comparison
            return self.call(call, but=replica)
        self._end(call, f"failed by {blame}")

    # Health. Each report and each piece of advice is one tick old, as between two workers.

    def _poll(self):
        for replica in [each for each in self.replicas if each.up]:
            catalog, key, replica.polled_at = replica.catalog, self.model.key, self.now
            changed = replica.counters != catalog.counters.get(key)
            catalog.change_counters({key: replica.counters} if changed else {}, self.now)
        self.at(self.now + POLL, self._poll)

    def _tick(self, observations):
        shown = self.evaluator.snapshot.replicas.items()
        self._health = {address: each.models.get(self.model.key) for address, each in shown}
        self._resume_callers()
        self.at(self.now + TICK, self._tick, self._report())
        for place, seen in observations.items():
            self.evaluator.observe(place, seen)
        self._send_probes(self.evaluator.step(self.replicas, Circumstances(), self.now))
        for index, replica in enumerate(self.replicas):
            if self.health(index).down:
                self.ever_down.add(replica.address)
            if self.evaluator.snapshot.replicas[replica.address].needs_restart:
                self.restarts_due.add((replica.address, replica.epoch))

    def _resume_callers(self):
        paused, self._paused = self._paused, []
        for call, but in paused:
            self.call(call, but)

    def _report(self):
        observations = {}
        for replica in self.replicas:
            seen = observations[replica.address, self.model.key] = copy.copy(replica.seen)
            ours = [call for call in replica.calls() if not call.direct]
            seen.inside = sum(not call.order for call in ours)
            seen.waiting_since = min((call.sent_at for call in ours), default=None)
            seen.ejected_until = replica.ejection.until
        return observations

    def _send_probes(self, orders):
        for order in orders:
            if order.alone:
                order.tracker.replica.reserved, self.pauses = order, self.pauses + 1
                self.at(self.now + 2 * LONGEST_PAUSE, self._release, order)
            self._send_probe(Call(0.01, order=order))

    def _send_probe(self, call):
        order, replica = call.order, call.order.tracker.replica
        callers = [each for each in replica.calls() if not (each.order or each.direct)]
        if not (order.alone and callers) or order.beside_callers:
            self.samples_sent.append(order.sample)
            self._send(replica, call)
        elif self.now > order.sent_at + LONGEST_PAUSE:
            self._probe_ended(call, ProbeResult(Outcome.CROWDED))
        else:
            self.at(self.now + 0.005, self._send_probe, call)

    def _release(self, order):
        if order.tracker.replica.reserved is order:
            order.tracker.replica.reserved = False
            self._resume_callers()

    def _probe_ended(self, call, result):
        self._release(call.order)
        self._send_probes(self.evaluator.probe_ended(call.order, result, self.now))
