"""Builds the long-lived objects of one worker process, and closes them in reverse order."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from time import monotonic

from gateway.admission.budget import ByteBudget
from gateway.admission.controller import AdmissionController
from gateway.admission.cpu import CpuLoad
from gateway.admission.replies import ReplyForecasts
from gateway.config.live import LiveSettings
from gateway.health.monitor import HealthMonitor
from gateway.health.prober import Prober
from gateway.loading.admin import Admin
from gateway.loading.catch_up import CatchUp
from gateway.loading.loader import Loader
from gateway.loading.model_names import ModelNames
from gateway.loading.on_demand import OnDemand
from gateway.loading.repository import Repository
from gateway.loading.resolver import Resolver
from gateway.loading.upkeep import Upkeep
from gateway.pipeline.arrival_order import ArrivalOrder
from gateway.pipeline.services import Services
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.plans import Plans
from gateway.routing.router import Router
from gateway.routing.sequence_targets import SequenceTargets
from gateway.runtime.background import BackgroundTasks, until_next_tick
from gateway.runtime.fifo import FifoQueues
from gateway.runtime.published_settings import APPLY_EVERY, PublishedSettings
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.events import events
from gateway.telemetry.logs import Throttle, set_log_level, stderr_writer
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.metrics_server import metrics_server
from gateway.telemetry.tracing import tracing_from_environment
from gateway.tenants.keys import FOLLOW_EVERY, ApiKeys
from gateway.tenants.rate_store import RateStore
from gateway.tenants.rates import Rates
from gateway.triton.cluster import Cluster
from gateway.triton.shm.registry import ShmRegistry
from gateway.triton.transport import Transport

_GAUGES_EVERY = 0.1
_IDLE_GAUGES_EVERY = 5  # ticks
_SET_TIMERS_EVERY = 0.5


@dataclass(frozen=True, slots=True, kw_only=True)
class Worker(Services):
    """What the pipeline needs, and what the routes outside it need as well."""

    shm: ShmRegistry
    health: HealthMonitor
    state_dir: SharedStateDir
    admin: Admin

    async def set_deadline_timers(self) -> None:
        for deadline in list(self.far_deadlines):
            deadline.set_timer()

    def update_gauges(self) -> None:
        """Runs on a timer and at each scrape, so that no request pays for it."""
        metrics, regions = self.metrics, self.shm.pool.regions
        queued, inflight, limit = Counter[str](), Counter[str](), Counter[str]()
        for scheduler in self.admission.schedulers.values():
            queued[name := scheduler.name] += scheduler.queued
            for capacity in scheduler.replicas.values():
                inflight[name] += capacity.jobs
                limit[name] += capacity.limit.value * (capacity.present and capacity.healthy)
        self.state_dir.write_worker_report(+queued, "queues")  # `+` leaves out the empty ones
        metrics.queued.set_all(queued)
        metrics.inflight.set_all(inflight)
        metrics.limit.set_all(limit)
        metrics.health = self.health.gauges()
        metrics.flush()
        metrics.log_drops.publish()
        metrics.held_bytes.set(self.budget.held)
        metrics.shm_reserved.set(sum(region.size for region in regions))
        metrics.shm_used.set(sum(region.slots.used for region in regions))
        metrics.tasks.set(len(asyncio.all_tasks()))


@contextlib.asynccontextmanager
async def run_worker(
    settings: LiveSettings, state_name: str | None, keys: ApiKeys, looks_only: bool = False
) -> AsyncIterator[Worker]:
    """`looks_only`: it neither loads nor unloads a model of its own accord."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(stderr_writer.drain)  # uvicorn ends by a signal, which skips atexit
        state_dir = stack.enter_context(contextlib.closing(SharedStateDir(state_name)))
        stack.enter_context(events.kept_in(state_dir))
        published = PublishedSettings(state_dir)
        _apply_reload(settings, published)
        metrics = stack.enter_context(contextlib.closing(Metrics(state_dir)))
        cpu = stack.enter_context(contextlib.closing(CpuLoad()))
        if tracing := tracing_from_environment():
            stack.callback(tracing.close)
        numbers = stack.enter_context(contextlib.closing(SharedNumbers(state_dir)))
        rates = Rates(numbers, monotonic)
        rate_store = RateStore(settings, rates, metrics.rate_store_down.set)
        cluster = Cluster(settings)
        shm = ShmRegistry(settings, cluster, state_dir, metrics)
        admission = AdmissionController(settings, cluster, state_dir, cpu, numbers)
        transport = Transport(shm, metrics, cpu.encoding)
        plans = Plans(state_dir)
        dispatcher = Dispatcher(cluster, admission, transport, cpu.encoding, plans, metrics)
        router = Router(cluster, admission, dispatcher, state_dir, metrics)
        prober = Prober(settings, dispatcher, metrics)
        health = HealthMonitor(settings, state_dir, cluster, admission, dispatcher, shm, prober)
        repository, catch_up = Repository(cluster), CatchUp(cluster, numbers)
        loader = Loader(settings, state_dir, numbers, metrics)
        on_demand = OnDemand(cluster, health, repository, loader)
        admin = Admin(cluster, health, repository, loader, catch_up)
        upkeep = Upkeep(settings, state_dir, cluster, dispatcher, repository, loader, catch_up)
        resolver = Resolver(cluster, admission, health, repository, loader, on_demand)
        router.rerouting.load_again = resolver.load_again
        names = ModelNames(settings, state_dir, cluster, repository, loader.ledger)
        follow_cluster = cluster.on_change

        def on_change() -> None:
            names.follow()  # first, so that nothing takes up a new model with another's settings
            follow_cluster()

        cluster.on_change = on_change
        budget = ByteBudget()
        worker = Worker(
            keys=keys,
            rates=rates,
            cluster=cluster,
            resolver=resolver,
            sequence_targets=SequenceTargets(cluster, state_dir),
            budget=budget,
            replies=ReplyForecasts(),
            cpu=cpu,
            admission=admission,
            router=router,
            plans=plans,
            arrival_order=ArrivalOrder(),
            sequences=FifoQueues(),
            metrics=metrics,
            tracing=tracing,
            log_throttle=Throttle(),
            far_deadlines=set(),
            shm=shm,
            health=health,
            state_dir=state_dir,
            admin=admin,
        )
        background = BackgroundTasks()
        for part in (
            cluster,
            shm,
            dispatcher,
            health,
            on_demand,
            admin,
            upkeep,
            rate_store,
            background,
        ):
            stack.push_async_callback(part.close)

        if port := settings.current.metrics.port:
            stack.enter_context(metrics_server(metrics, settings.current.host, port))
        await cluster.start()
        shm.start()
        if looks_only:
            await resolver.loadable(settings.current)
        else:
            await upkeep.start()
            health.control = upkeep
        names.follow()
        health.start()
        background.start(_measure_lag_and_gauges(worker))
        background.repeat(_SET_TIMERS_EVERY, worker.set_deadline_timers)
        keys.adopt(settings.current)
        background.repeat(FOLLOW_EVERY, keys.follow)
        background.repeat(FOLLOW_EVERY, rate_store.exchange)

        async def follow_settings() -> None:
            reloaded = _apply_reload(settings, published)
            names.follow()
            if reloaded:
                keys.adopt(settings.current)
                cluster.resolve_now.set()

        background.repeat(APPLY_EVERY, follow_settings)
        yield worker


def _apply_reload(settings: LiveSettings, published: PublishedSettings) -> bool:
    before, settings.current = settings.current, published.updated(settings.current)
    if settings.current is not before:
        set_log_level(settings.current.log)
    return settings.current is not before


async def _measure_lag_and_gauges(worker: Worker) -> None:
    changing = True
    for tick in itertools.count():
        due = monotonic() + (pause := until_next_tick(_GAUGES_EVERY))
        await asyncio.sleep(pause)
        lag = max(monotonic() - due, 0.0)
        worker.cpu.record_lag(lag)
        worker.metrics.loop_lag.observe(lag)
        worker.budget.transfers.measure(monotonic())
        was_changing, changing = (
            changing,
            bool(worker.budget.held or worker.metrics.timings.pending),
        )
        if changing or was_changing or tick % _IDLE_GAUGES_EVERY == 0:
            worker.update_gauges()
