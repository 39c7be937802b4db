"""Seeded mixes of traffic, served by the real queues and by a scheduler that knows all costs."""

import heapq
import random
from dataclasses import dataclass, replace
from functools import partial

from gateway.admission.priority import Priority
from tests.admission.simulation import TRANSIT, Clock, Simulation

COSTS = {
    "even": lambda rng: 1.0,
    "spread": lambda rng: rng.lognormvariate(-0.125, 0.5),
    "a few costly": lambda rng: 10.0 if rng.random() < 0.03 else 0.72,
}
DEADLINES = {"short": [6], "medium": [25], "long": [100], "mixed": [8, 25, 100]}  # in executions
EXECUTIONS = 600  # the length of a run


@dataclass(frozen=True)
class Arrival:
    at: float
    timeout: float
    priority: Priority
    work: float


@dataclass(frozen=True)
class Mix:
    seed: int
    seconds: float
    batch: int
    instances: int
    slowness: tuple[int, ...]  # of each replica
    gateways: int
    workers: int
    direct: int  # callers that go straight to the first replica, and wait for their answers
    load: float  # as a multiple of capacity
    costs: str
    deadlines: str
    priorities: bool
    sized: bool = False  # a request's size shows its cost

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed).choice
        batch, instances = pick([(1, 1), (1, 1), (1, 4), (4, 2), (8, 1)])
        return cls(
            *(seed, pick([0.01, 0.02, 0.05, 0.2]), batch, instances),
            slowness=pick([(1,), (1,), (1, 1), (1, 3), (1, 10), (1, 1, 5)]),
            gateways=pick([1, 1, 2, 3]),
            workers=pick([1, 1, 2]),
            direct=pick([0, 0, 0, 2, 8]) * batch * instances,
            load=pick([0.5, 0.9, 1.5, 4]),
            costs=pick(list(COSTS)),
            deadlines=pick(list(DEADLINES)),
            priorities=pick([False, True]),
        )

    def arrivals(self):
        rng, at = random.Random(self.seed), 0.0
        capacity = sum(1 / each for each in self.slowness) * self.batch * self.instances
        levels = [Priority.HIGH, Priority.NORMAL, Priority.NORMAL, Priority.LOW]
        while (at := at + rng.expovariate(self.load * capacity)) < EXECUTIONS:
            timeout = rng.choice(DEADLINES[self.deadlines]) * self.seconds
            priority = rng.choice(levels) if self.priorities else Priority.NORMAL
            yield Arrival(at * self.seconds, timeout, priority, COSTS[self.costs](rng))

    @property
    def duration(self):
        return (EXECUTIONS + max(DEADLINES[self.deadlines])) * self.seconds


def through_gateways(mix):
    shape = mix.batch, mix.workers, mix.gateways, mix.instances, "abc"[: len(mix.slowness)]
    sim = Simulation(mix.seconds, *shape, seed=mix.seed)
    for replica, slowness in zip(sim.replicas.values(), mix.slowness, strict=True):
        replica.slowness = slowness
    sim.keep_calling_directly(mix.direct)
    for each in mix.arrivals():
        size = round(1000 * each.work) * mix.sized
        call = partial(sim.call, each.timeout, priority=each.priority, work=each.work, size=size)
        sim.at(sim.now + each.at, call)
    sim.run(mix.duration)
    return sim


class Clairvoyant(Clock):
    """One queue for all gateways. It fills each free instance, and starts nothing that is late.

    It cannot pass the direct callers: a request starts on their replica only once their queue
    would have let it through, and they get half of that replica's time.
    """

    def __init__(self, mix, order):
        super().__init__()
        self.now, self.served = 0.0, 0
        self._mix, self._sort_key = mix, order
        self._waiting = [[] for _ in mix.slowness]  # each replica's view of the one queue
        self._started = set()
        self._free = [mix.instances] * len(mix.slowness)
        self._owed = 0.0  # to the direct callers, in seconds
        behind_direct = max(mix.direct / mix.batch / mix.instances - 1, 0) * mix.seconds
        for number, arrival in enumerate(mix.arrivals()):
            for replica in range(len(mix.slowness)):
                delay = TRANSIT + (0 if replica else behind_direct)
                self.at(arrival.at + delay, self._arrive, replica, number, arrival)
        self.run(mix.duration)

    def _arrive(self, replica, number, arrival):
        place = arrival.priority, self._sort_key(arrival), number, arrival
        heapq.heappush(self._waiting[replica], place)
        self._fill(replica)

    def _finish(self, replica):
        self._free[replica] += 1
        self._fill(replica)

    def _fill(self, replica):
        shared = self._mix.direct and not replica
        while self._free[replica]:
            seconds = 0 if shared and self._owed > 0 else self._start_batch(replica)
            if shared and seconds:
                self._owed += seconds
            elif shared:
                seconds = self._mix.seconds
                self._owed = max(self._owed - seconds, -seconds)
            elif not seconds:
                return
            self._free[replica] -= 1
            self.at(self.now + seconds, self._finish, replica)

    def _start_batch(self, replica):
        """Returns the seconds that it takes."""
        mix, waiting = self._mix, self._waiting[replica]
        size, seconds, due, later = 0, 0.0, float("inf"), []
        while waiting and size < mix.batch and len(later) < mix.batch:
            *_, number, arrival = place = heapq.heappop(waiting)
            takes = arrival.work * mix.seconds * mix.slowness[replica]
            left = arrival.at + arrival.timeout - self.now - TRANSIT
            if number in self._started or takes > left:
                continue
            if max(seconds, takes) > min(due, left):
                later.append(place)
                continue
            self._started.add(number)
            size, seconds, due = size + 1, max(seconds, takes), min(due, left)
        for place in later:
            heapq.heappush(waiting, place)
        self.served += size
        return seconds


def best_possible(mix):
    """By deadline is best while the load fits, and cheapest first when it does not."""
    orders = [lambda each: each.at + each.timeout]
    if mix.costs != "even":
        orders.append(lambda each: each.work)
    return max(Clairvoyant(mix, order).served for order in orders)


def ratio(mix):
    """Answers in time through the gateways, over those of the scheduler. None if it has few."""
    best = best_possible(mix)
    return through_gateways(mix).served(mix.duration) / best if best >= 50 else None


def ratios(seeds, sized=False):
    """Each mix's ratio, worst first. `sized`: those with unequal costs, which their sizes show."""
    mixes = [replace(mix, sized=sized) for mix in map(Mix.draw, seeds)]
    mixes = [mix for mix in mixes if not (sized and mix.costs == "even")]
    found = [(value, mix) for mix in mixes if (value := ratio(mix)) is not None]
    return sorted(found, key=lambda each: each[0])
