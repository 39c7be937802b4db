"""The scheduler's simulation, with each worker's estimate of demand and Triton's batch sizes."""

from dataclasses import dataclass, replace

from gateway.demand.estimator import Demand
from gateway.demand.offers import UNREAD
from gateway.demand.pace import Rules
from gateway.triton.catalog import Catalog
from tests.admission.simulation import POLL, TRANSIT, Engine, Replica, Simulation

TARGET = "m", "1"
ROW_BYTES = 100


def rows_of(call):
    return sum(caller.job.rows for caller in call.callers)


@dataclass(eq=False)
class ByRows(Replica):
    """An execution takes a fixed time and some for each row, give or take a tenth."""

    def _execute(self):
        sim = self.sim
        while self.waiting and self.busy < sim.model.instances:
            self.busy += 1
            batch = [self.waiting.popleft()]
            rows = rows_of(batch[0][0])
            while self.waiting and rows + rows_of(self.waiting[0][0]) <= sim.fullest:
                batch.append(self.waiting.popleft())
                rows += rows_of(batch[-1][0])
            seconds = sim.execution(rows) * self.slowness * sim.rng.uniform(0.9, 1.1)
            sim.at(sim.now + seconds, self._finish, batch, sim.now)

    def _finish(self, batch, began):
        past, ns = self.counters, round((self.sim.now - began) * 1e9)
        super()._finish(batch, began)
        rows = sum(rows_of(call) for call, _ in batch)
        self.counters = self.counters._replace(
            batches=past.batches + 1,
            rows=past.rows + rows,
            rows_squared=past.rows_squared + rows**2,
            batch_ns=past.batch_ns + ns,
            row_ns=past.row_ns + rows * ns,
        )


@dataclass(eq=False)
class CountingEngine(Engine):
    def enqueue(self, call):
        super().enqueue(call)
        self.counters = self.counters._replace(finished=self.counters.requests)


class DemandSimulation(Simulation):
    def __init__(self, seconds, per_row=0.0, merged=False, **options):
        super().__init__(seconds, **options)
        self.per_row, self.merged = per_row, merged
        self.fullest = self.batch * self.model.mixes_requests
        slots = options.get("engine_slots")
        for address in self.replicas:
            self.replicas[address] = CountingEngine(self, slots=slots) if slots else ByRows(self)
        self.demands = {worker: Demand(lambda _: Rules(merged)) for worker in self.workers}
        for worker, demand in self.demands.items():
            worker.scheduler.on_release = demand.call_ended
            catalogs = {address: Catalog() for address in self.replicas}
            for address, catalog in catalogs.items():
                catalog.change_models({self.model.key: self.model})
                self.at(self.now + TRANSIT, self.every, POLL, self._count, demand, address, catalog)
            demand.follow(catalogs)

    def _count(self, demand, address, catalog):
        catalog.change_counters({self.model.key: self.replicas[address].counters}, self.now)
        demand.polled(address, catalog)

    def execution(self, rows):
        return self.seconds + self.per_row * rows

    def full_rate(self, rows=1):
        """The requests a second that one replica can serve."""
        if self.model.decoupled:
            return self.replicas["a"].slots / self.seconds
        together = max((self.batch if self.merged else self.fullest) // rows, 1)
        return self.model.instances * together / self.execution(together * rows)

    def call(self, timeout=0.5, rows=1, **more):
        """As the pipeline does, it refuses a hopeless request before it knows its rows."""
        worker = self.rng.choice(self.workers)
        demand, scheduler, size = self.demands[worker], worker.scheduler, rows * ROW_BYTES
        job = self.job(timeout, merge_key="alike" if self.merged else None)
        if scheduler.waiting.length and scheduler.refusal(replace(job), self.now):
            demand.offers.end(demand.offers.begin(TARGET, size, UNREAD, self.now))
            demand.refused(self.model.key, self.now)
            return None
        offer = demand.offers.begin(TARGET, size, rows, self.now)
        more |= {"rows": rows, "worker": worker, "merge_key": job.merge_key}
        return super().call(timeout, then=lambda: demand.offers.end(offer), **more)

    def wanted_at(self, times, seconds=30, evenly=False, rows=1, **options):
        """The sum over all workers, after so long at `times` one replica's rate."""
        rate = times * self.full_rate(rows)
        if evenly:
            for number in range(round(rate * seconds)):
                self.at(self.now + number / rate, lambda: self.call(rows=rows, **options))
        elif rate:
            self.offer(rate, seconds, rows=rows, **options)
        self.run(seconds)
        return self.wanted()

    def wanted(self):
        return sum(sum(each.wanted(self.now).values()) for each in self.demands.values())
