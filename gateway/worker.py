"""Builds the long-lived objects of one worker process, and closes them in reverse order."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from functools import partial
from time import monotonic

from gateway.admission.budget import ByteBudget
from gateway.admission.controller import AdmissionController
from gateway.admission.cpu import CpuLoad
from gateway.admission.replies import ReplyForecasts
from gateway.capture.recorder import Recorder
from gateway.config.live import LiveSettings
from gateway.config.reload import without_restart
from gateway.demand.estimator import Demand
from gateway.demand.pace import Rules
from gateway.health.prober import Prober
from gateway.health.view import HealthView
from gateway.loading.activity import Activity
from gateway.loading.load_requests import LoadRequests
from gateway.loading.model_names import ModelNames
from gateway.loading.published import LEDGER, LISTING
from gateway.loading.resolver import Resolver
from gateway.loading.use import Uses
from gateway.pipeline.arrival_order import ArrivalOrder
from gateway.pipeline.services import Services
from gateway.pipeline.step_numbers import StepNumbers
from gateway.pipeline.waiting_room import WaitingRoom
from gateway.rollouts.published import STAGES
from gateway.rollouts.targets import with_rollouts
from gateway.rollouts.trials import Trials
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.plans import Plans
from gateway.routing.router import Router
from gateway.routing.sequence_targets import SequenceTargets
from gateway.runtime.background import BackgroundTasks, until_next_tick, wait_at_most
from gateway.runtime.board import Changed
from gateway.runtime.fifo import FifoQueues
from gateway.runtime.hub import SYNC
from gateway.runtime.link import Link
from gateway.runtime.notes import Notes
from gateway.runtime.setup import SETTINGS, STARTED, settings_on
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.telemetry.logs import Throttle, set_log_level, stderr_writer
from gateway.telemetry.metrics import Counts, Metrics
from gateway.telemetry.reports import GAUGES, Reporter
from gateway.telemetry.tracing import tracing_from_environment
from gateway.tenants.keys import ApiKeys
from gateway.tenants.keys_file import KEYS
from gateway.tenants.rate_store import RateStore
from gateway.tenants.rates import Rates
from gateway.tenants.signing_keys import REFETCH, SIGNING_KEYS, Refetcher
from gateway.tensors.model import Model
from gateway.triton.mirror import MirroredCluster, MirroredReplica
from gateway.triton.published import Place
from gateway.triton.shm.registry import ShmRegistry
from gateway.triton.transport import Transport

_TICK, _SLOW_TICK = 0.1, 0.5


@dataclass(frozen=True, slots=True, kw_only=True)
class Worker(Services):
    """What the pipeline needs, and what the routes outside it need as well."""

    shm: ShmRegistry
    health: HealthView
    link: Link
    reporter: Reporter

    def report_now(self) -> None:
        self.health.report()
        self.reporter.report_now()
        self.trials.report()

    async def tick(self, dispatcher: Dispatcher) -> None:
        """Slow until a call begins, since to wake costs an idle worker more than all else."""
        self.health.report()
        self.reporter.report()
        self.trials.report()
        self.resolver.uses.renew(dispatcher.left_to_triton)
        self.budget.transfers.measure(monotonic())
        busy = dispatcher.at_work.is_set() or dispatcher.has_calls or self.budget.held
        dispatcher.at_work.clear()
        due = monotonic() + (pause := until_next_tick(_TICK if busy else _SLOW_TICK))
        if busy:
            await asyncio.sleep(pause)
        elif await wait_at_most(dispatcher.at_work, pause):
            dispatcher.at_work.set()
            return
        self.cpu.record_lag(lag := max(monotonic() - due, 0.0))
        self.metrics.loop_lag.observe(lag)

    def set_deadline_timers(self) -> None:
        for deadline in list(self.far_deadlines):
            deadline.set_timer()

    def gauges(self) -> Counts:
        """For a scrape."""
        metrics, regions = self.metrics, self.shm.pool.regions
        queued, inflight, limit = self.waiting_room.by_model(), Counter[str](), Counter[str]()
        for scheduler in self.admission.schedulers.values():
            replicas = scheduler.replicas.values()
            queued[name := scheduler.name] += scheduler.queued
            inflight[name] += sum([each.jobs for each in replicas])
            limit[name] += sum([c.limit.value for c in replicas if c.present and not c.fault])
        metrics.queued.set_all(queued)
        metrics.inflight.set_all(inflight)
        metrics.limit.set_all(limit)
        metrics.replicas_wanted.set_all(self.demand.wanted(monotonic()))
        metrics.held_bytes.set(self.budget.held)
        metrics.shm_reserved.set(sum(region.size for region in regions))
        metrics.shm_used.set(sum(region.slots.used for region in regions))
        metrics.tasks.set(len(asyncio.all_tasks()))
        self.report_now()
        return metrics.take_gauges()


@contextlib.asynccontextmanager
async def run_worker(settings: LiveSettings, link: Link, keys: ApiKeys) -> AsyncIterator[Worker]:
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(stderr_writer.drain)  # uvicorn ends by a signal, which skips atexit
        stack.push_async_callback(link.close)
        await link.join()
        await link.ask(STARTED)
        board, metrics, notes = link.board, Metrics(), Notes(link)
        numbers = SharedNumbers(link.table)
        cpu = stack.enter_context(contextlib.closing(CpuLoad()))
        if tracing := tracing_from_environment():
            stack.callback(tracing.close)
        rates = Rates(numbers, monotonic)
        rate_store = RateStore(settings, rates, metrics.rate_store_down.set)
        cluster = MirroredCluster(settings, link)
        shm = ShmRegistry(settings, cluster, notes, metrics)
        admission = AdmissionController(settings, cluster, cpu, numbers)
        transport, plans = Transport(shm, metrics, cpu.encoding), Plans(notes)
        dispatcher = Dispatcher(cluster, admission, transport, cpu.encoding, plans, metrics)
        router = Router(cluster, admission, dispatcher, numbers, metrics)
        health = HealthView(settings, link, cluster, admission, dispatcher, shm)
        uses = Uses(numbers)
        activity, on_demand = Activity(numbers, uses), LoadRequests(link, uses)
        resolver = Resolver(cluster, admission, health, board, uses, on_demand)
        router.rerouting.load_again = resolver.load_again
        names = ModelNames(settings, board, cluster)

        def rules(model: Model) -> Rules:
            merged = not plans.of(model, settings.current).why_not_merged
            return Rules(merged, settings.current.for_model(model.name).max_inflight)

        demand = Demand(rules)
        admission.on_release = demand.call_ended
        worker = Worker(
            keys=keys,
            rates=rates,
            cluster=cluster,
            resolver=resolver,
            sequence_targets=SequenceTargets(cluster, numbers),
            budget=ByteBudget(),
            replies=ReplyForecasts(),
            cpu=cpu,
            admission=admission,
            demand=demand,
            waiting_room=WaitingRoom(),
            router=router,
            plans=plans,
            trials=Trials(link, cluster, admission, dispatcher, cpu),
            arrival_order=ArrivalOrder(),
            sequences=FifoQueues(),
            recorder=Recorder(settings, metrics),
            step_numbers=StepNumbers(numbers),
            metrics=metrics,
            tracing=tracing,
            log_throttle=Throttle(),
            far_deadlines=set(),
            shm=shm,
            health=health,
            link=link,
            reporter=Reporter(link, metrics),
        )
        background = BackgroundTasks()
        for part in (cluster, shm, dispatcher, on_demand, rate_store, background):
            stack.push_async_callback(part.close)
        stack.push_async_callback(worker.trials.close)
        # The link closes first, or a probe that is cancelled here would be blamed for a crash.
        stack.push_async_callback(link.close)
        stack.callback(worker.report_now)
        stack.push_async_callback(worker.recorder.close)

        def follow_settings(changed: Changed) -> None:
            if changed.has(SETTINGS) or changed[STAGES]:
                given = with_rollouts(settings_on(board), board[STAGES])
                settings.current = without_restart(settings.current, given)[0]
                worker.trials.follow(settings.current)
                set_log_level(settings.current.log)
                names.follow()
                admission.follow_all()
            keys.follow(settings.current, board[KEYS], board[SIGNING_KEYS])
            dispatcher.on_call = activity.note_call if settings.current.loading.on_demand else None

        def follow_names(_: object = None) -> None:
            names.follow()
            uses.keep_only(cluster.names() | board.get(LISTING).names)
            activity.keep_only(cluster.replicas.values())

        def follow_cluster(places: Collection[Place], polled: list[MirroredReplica]) -> None:
            if places:
                follow_names()  # first, so that no new model gets another's settings
                demand.follow({each.address: each.catalog for each in cluster.live()})
                dispatcher.stirred.update(places)
                dispatcher.at_work.set()  # the next report may make the gateway ready
            admission.follow(places)
            for replica in polled:
                admission.adapt(replica)
                demand.polled(replica.address, replica.catalog)
            dispatcher.review_calls()

        keys.refetcher = Refetcher(partial(link.ask, REFETCH))
        cluster.on_change = follow_cluster
        board.watch("settings", follow_settings, SETTINGS, KEYS, SIGNING_KEYS, STAGES)
        cluster.start()
        board.watch("model names", follow_names, LEDGER, LISTING)
        health.held, health.asks_for_triton = worker.waiting_room.by_model, demand.is_waking
        health.start()
        Prober(settings, link, cluster, dispatcher, metrics)
        link.handlers.add(SYNC, worker.report_now)
        link.handlers.add(GAUGES, worker.gauges)
        await asyncio.gather(*[replica.connected() for replica in cluster.replicas.values()])
        await shm.start()

        def slow_tick() -> None:
            worker.set_deadline_timers()
            dispatcher.review_calls()  # a replica that is frozen gives no polls

        health.report()
        background.repeat("worker's tick", 0, partial(worker.tick, dispatcher))
        background.repeat("deadlines", _SLOW_TICK, slow_tick)
        background.repeat("rate store", _SLOW_TICK, rate_store.exchange)
        worker.recorder.start()
        yield worker
