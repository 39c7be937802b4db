"""The parts of one worker, built in order and taken down in reverse."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from time import monotonic

from gateway.admission.budget import ByteBudget
from gateway.admission.controller import AdmissionController
from gateway.admission.cpu import CpuLoad
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.health.monitor import HealthMonitor
from gateway.health.prober import Prober
from gateway.pipeline.lifecycle import Inference
from gateway.routing.inflight import InflightAttempts
from gateway.routing.router import Router
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.tracing import Tracing, tracing_from_environment
from gateway.triton.cluster import Cluster
from gateway.triton.shm.registry import ShmRegistry
from gateway.triton.transport import Transport

_GAUGE_EVERY = 0.1
_ARM_EVERY = 0.5


@dataclass(frozen=True, slots=True)
class Worker:
    settings: Settings
    metrics: Metrics
    tracing: Tracing | None
    cpu: CpuLoad
    budget: ByteBudget
    cluster: Cluster
    shm: ShmRegistry
    admission: AdmissionController
    inference: Inference
    monitor: HealthMonitor
    distant_calls: set[RequestContext] = field(default_factory=set)

    async def arm_distant_calls(self) -> None:
        for context in list(self.distant_calls):
            context.arm()

    def update_gauges(self) -> None:
        """On a timer and at a scrape, which keeps this work off the path of each request."""
        metrics, regions = self.metrics, self.shm.pool.regions
        admission = {(name,): gate for name, gate in self.admission.by_model.items()}
        capacities = {key: gate.capacities.values() for key, gate in admission.items()}
        metrics.queued.show({key: len(gate.queue) for key, gate in admission.items()})
        metrics.inflight.show(
            {key: sum(x.inflight for x in some) for key, some in capacities.items()}
        )
        metrics.limit.show(
            {
                key: sum(x.limit.value for x in some if x.present and x.healthy)
                for key, some in capacities.items()
            }
        )
        metrics.timings.flush()
        metrics.held_bytes.set(self.budget.held)
        metrics.shm_reserved.set(sum(region.size for region in regions))
        metrics.shm_used.set(sum(region.slots.used for region in regions))
        metrics.tasks.set(len(asyncio.all_tasks()))


@contextlib.asynccontextmanager
async def run_worker(settings: Settings, state_name: str | None) -> AsyncIterator[Worker]:
    async with contextlib.AsyncExitStack() as stack:
        state_dir = stack.enter_context(contextlib.closing(SharedStateDir(state_name)))
        metrics = stack.enter_context(contextlib.closing(Metrics(state_dir)))
        cpu = stack.enter_context(contextlib.closing(CpuLoad()))
        if tracing := tracing_from_environment():
            stack.callback(tracing.close)
        cluster = Cluster(settings)
        shm = ShmRegistry(settings.shm, cluster, state_dir, metrics)
        admission = AdmissionController(settings, cluster, state_dir, cpu)
        inflight = InflightAttempts(settings, cluster, admission, Transport(shm, metrics))
        router = Router(settings, cluster, admission, inflight, state_dir, metrics)
        prober = Prober(settings, inflight, metrics)
        monitor = HealthMonitor(settings, state_dir, cluster, admission, inflight, shm, prober)
        inference = Inference(settings, cluster, admission, router, cpu)
        budget = ByteBudget(settings.limits.max_queued_bytes)
        worker = Worker(
            settings, metrics, tracing, cpu, budget, cluster, shm, admission, inference, monitor
        )
        background = BackgroundTasks()
        for part in (cluster, shm, inflight, monitor, background):
            stack.push_async_callback(part.close)

        metrics.add_collector(monitor)
        if settings.metrics.port:
            metrics.listen(settings.host, settings.metrics.port)
        await cluster.start()
        shm.start()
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
