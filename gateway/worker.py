"""The parts of one worker, built in order and taken down in reverse."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from time import monotonic

from gateway.admission.budget import ByteBudget
from gateway.admission.controller import Gates
from gateway.admission.cpu import Cpu
from gateway.config.settings import Settings
from gateway.context import Call
from gateway.health.monitor import Monitor
from gateway.health.prober import Prober
from gateway.pipeline.lifecycle import Inference
from gateway.routing.inflight import Flights
from gateway.routing.router import Dispatcher
from gateway.runtime.background import Background
from gateway.runtime.state_dir import Runtime
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.tracing import Tracing, tracing_from_environment
from gateway.triton.cluster import Fleet
from gateway.triton.shm.registry import Sharing
from gateway.triton.transport import Transport

_GAUGE_EVERY = 0.1
_ARM_EVERY = 0.5


@dataclass(frozen=True, slots=True)
class Worker:
    settings: Settings
    metrics: Metrics
    tracing: Tracing | None
    cpu: Cpu
    budget: ByteBudget
    fleet: Fleet
    sharing: Sharing
    gates: Gates
    inference: Inference
    monitor: Monitor
    distant_calls: set[Call] = field(default_factory=set)

    async def arm_distant_calls(self) -> None:
        for call in list(self.distant_calls):
            call.arm()

    def update_gauges(self) -> None:
        """On a timer and at a scrape, which keeps this work off the path of each request."""
        metrics, regions = self.metrics, self.sharing.pool.regions
        gates = {(name,): gate for name, gate in self.gates.by_model.items()}
        lanes = {key: gate.lanes.values() for key, gate in gates.items()}
        metrics.queued.show({key: len(gate.queue) for key, gate in gates.items()})
        metrics.inflight.show({key: sum(x.inflight for x in some) for key, some in lanes.items()})
        metrics.limit.show(
            {
                key: sum(x.limit.value for x in some if x.present and x.healthy)
                for key, some in lanes.items()
            }
        )
        metrics.timings.flush()
        metrics.held_bytes.set(self.budget.held)
        metrics.shm_reserved.set(sum(region.size for region in regions))
        metrics.shm_used.set(sum(region.slots.used for region in regions))
        metrics.tasks.set(len(asyncio.all_tasks()))


@contextlib.asynccontextmanager
async def run_worker(settings: Settings, runtime_name: str | None) -> AsyncIterator[Worker]:
    async with contextlib.AsyncExitStack() as stack:
        runtime = stack.enter_context(contextlib.closing(Runtime(runtime_name)))
        metrics = stack.enter_context(contextlib.closing(Metrics(runtime)))
        cpu = stack.enter_context(contextlib.closing(Cpu()))
        if tracing := tracing_from_environment():
            stack.callback(tracing.close)
        fleet = Fleet(settings)
        sharing = Sharing(settings.shm, fleet, runtime, metrics)
        gates = Gates(settings, fleet, runtime, cpu)
        flights = Flights(settings, fleet, gates, Transport(sharing, metrics))
        dispatcher = Dispatcher(settings, fleet, gates, flights, runtime, metrics)
        prober = Prober(settings, flights, metrics)
        monitor = Monitor(settings, runtime, fleet, gates, flights, sharing, prober)
        inference = Inference(settings, fleet, gates, dispatcher, cpu)
        budget = ByteBudget(settings.limits.max_queued_bytes)
        worker = Worker(
            settings, metrics, tracing, cpu, budget, fleet, sharing, gates, inference, monitor
        )
        background = Background()
        for part in (fleet, sharing, flights, monitor, background):
            stack.push_async_callback(part.close)

        metrics.add_collector(monitor)
        if settings.metrics.port:
            metrics.listen(settings.host, settings.metrics.port)
        await fleet.start()
        sharing.start()
        monitor.start()
        background.start(_watch_the_loop(worker))
        background.repeat(_ARM_EVERY, worker.arm_distant_calls)
        yield worker


async def _watch_the_loop(worker: Worker) -> None:
    while True:
        due = monotonic() + _GAUGE_EVERY
        await asyncio.sleep(_GAUGE_EVERY)
        lag = max(monotonic() - due, 0.0)
        worker.cpu.record_lag(lag)
        worker.metrics.loop_lag.observe(lag)
        worker.update_gauges()
