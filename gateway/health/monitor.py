"""Runs in every worker: reports its observations, and applies the evaluator's HealthSnapshot."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator
from time import monotonic, thread_time
from typing import Any, Protocol

from gateway.admission.controller import AdmissionController, Load
from gateway.config.live import LiveSettings
from gateway.health.advice import only_failing, routing_advice
from gateway.health.changes import ChangeLog
from gateway.health.evaluator import HealthEvaluator, Reports
from gateway.health.healing import ReloadOrder
from gateway.health.pace import EvaluationPace
from gateway.health.prober import Prober
from gateway.health.probes import Outcome, ProbeResult
from gateway.health.snapshot import HealthSnapshot
from gateway.health.snapshot_file import SnapshotFile
from gateway.health.state import ModelHealth, State
from gateway.health.tracker import ProbeOrder
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.observations import Observations
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.state_dir import SharedStateDir
from gateway.runtime.supervisor_state import SupervisorState
from gateway.telemetry.health_gauges import HealthGauges
from gateway.telemetry.logs import log
from gateway.triton.cluster import Cluster
from gateway.triton.shm.registry import ShmRegistry

_TICK = 0.1
_LONGEST_SKIP = 1.0  # an idle worker skips the ticks that would find nothing new
_STATES = [state.value for state in State]


class ModelControl(Protocol):
    def may_be_absent(self) -> set[str]: ...

    def missing(self) -> dict[str, list[str]]: ...

    def is_missed(self, name: str) -> bool: ...

    def rests(self, name: str) -> bool: ...

    async def reload(self, address: str, name: str, spared: set[str]) -> bool: ...


class HealthMonitor:
    def __init__(
        self,
        settings: LiveSettings,
        state_dir: SharedStateDir,
        cluster: Cluster,
        admission: AdmissionController,
        dispatcher: Dispatcher,
        shm: ShmRegistry,
        prober: Prober,
    ) -> None:
        self.snapshot = HealthSnapshot()
        self.draining = False
        self.control: ModelControl | None = None
        self.proven: set[str] = set()  # the keys of models that have answered since they came
        self.only_failing: set[str] = set()
        self._settings = settings
        self._state_dir = state_dir
        self._cluster = cluster
        self._admission = admission
        self._dispatcher = dispatcher
        self._shm = shm
        self._prober = prober
        self._evaluator: HealthEvaluator | None = None
        self._pace = EvaluationPace()
        self._changes = ChangeLog(self.snapshot)
        self._file = SnapshotFile(state_dir)
        self._asked_at: dict[str, float] = {}
        self._due = 0.0
        self._last_facts: object = None
        self._ticked = asyncio.Event()
        self._background = BackgroundTasks()

    def start(self) -> None:
        self._background.repeat(_TICK, self._tick, self._cluster.changed)

    async def close(self) -> None:
        await self._background.close()

    def why_not_ready(self) -> str:
        return "shutting down" if self.draining else self.snapshot.not_ready or self._own_problem()

    async def probe_now(self, name: str, timeout: float) -> set[tuple[str, str]]:
        """Probes the model `name`, or all if it is "". A step is probed through its ensembles.

        Returns the replica and the model key of each that did not pass.
        """
        asked_at = self._asked_at[name] = self._due = monotonic()

        def each() -> Iterator[tuple[tuple[str, str], ModelHealth]]:
            for address, replica in self.snapshot.replicas.items():
                for key, health in replica.models.items():
                    known = self._cluster.known(health.name, health.version)
                    if name in ("", health.name, *(known.names if known else ())):
                        yield (address, key), health

        def not_evaluated_yet() -> bool:
            """The model was loaded a moment ago, and is not in the snapshot yet."""
            return bool(name and self._cluster.holders(name) and name not in self.snapshot.names())

        def pending(address: str, health: ModelHealth) -> bool:
            if health.state == State.ABSENT:
                return self.snapshot.replicas[address].up
            return bool(health.probes.sample) and not health.down and health.probes.began < asked_at

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._ticked.wait()
                while not_evaluated_yet() or any(pending(key[0], health) for key, health in each()):
                    await self._ticked.wait()
        return {k for k, h in each() if pending(k[0], h) or not h.ready or not h.probes.last_ok}

    def _own_problem(self) -> str:
        problems = [self._shm.problem(replica) for replica in self._cluster.live()]
        if not problems:
            return "no Triton is reachable"
        return f"shm.mode is required, but {problems[0]}" if all(problems) else ""

    def _next_due(self, now: float) -> float:
        """Until when nothing can change by itself, in an idle and healthy gateway."""
        models = list(self.snapshot.all_models())
        unwell = any(not each.ready or each.paused or each.probes.failures for each in models)
        if unwell or self._asked_at or self.snapshot.not_ready:
            return now
        interval = self._settings.current.health.probe_interval_ms / 1000
        probes = [each.probes.ended + interval for each in models if self._evaluator]
        return min([now + _LONGEST_SKIP, *(due for due in probes if due > now)])

    async def _tick(self) -> None:
        polls = [(each, each.up, each.polled_at) for each in self._cluster.replicas.values()]
        news, now = (polls, self._settings.current), monotonic()
        facts = self._state_dir.revision(), news
        if now < self._due and facts == self._last_facts and self._dispatcher.unchanged:
            return
        self._last_facts = facts
        loads = self._report()
        if not self._evaluator:
            self._follow_or_take_over()
        reports = self._state_dir.worker_reports() if loads or self._evaluator else {}
        others = [each for pid, each in reports.items() if loads and pid != os.getpid()]
        self._admission.set_other_workers(load for each in others for load in each["loads"])
        supervisor = SupervisorState.read(self._state_dir)
        self._prober.repository = supervisor.repository
        if self._evaluator:
            all_news = news, supervisor, [each["asked_at"] for each in reports.values()]
            if not self._pace.is_due(all_news, self.snapshot, now):
                self._due = now
                return
            began = thread_time()
            self._evaluate(self._evaluator, reports, supervisor)
            self._pace.evaluated(all_news, thread_time() - began, now)
        self._apply(supervisor)
        self._due = self._next_due(now)

    def _report(self) -> list[Load]:
        self._asked_at = {n: at for n, at in self._asked_at.items() if monotonic() - at < 60}
        loads = self._admission.loads()
        self._state_dir.write_worker_report(
            {
                "alive_at": int(monotonic()),
                "observations": [
                    (*key, found) for key, found in self._dispatcher.observations().items()
                ],
                "loads": loads,
                "asked_at": self._asked_at,
                "waiting_callers": self._admission.waiting_for_probes(),
                "shm": bool(self._shm.pool.regions),
                "problem": self._own_problem(),
            }
        )
        return loads

    def _follow_or_take_over(self) -> None:
        """Reads another worker's snapshot, and continues its work if that worker has gone."""
        self.snapshot = self._file.read()
        if self._state_dir.try_lock("health-evaluator"):
            self._evaluator = HealthEvaluator(self._settings, self.snapshot)
            self._changes = ChangeLog(self.snapshot)

    def _evaluate(
        self, evaluator: HealthEvaluator, by_worker: dict[int, Any], supervisor: SupervisorState
    ) -> None:
        reports = self._merged(by_worker.values())
        if self.control:
            on_demand = self._settings.current.loading.on_demand
            reports.may_reload = on_demand or supervisor.model_control
            reports.missing = self.control.missing()
            reports.may_be_absent = self.control.may_be_absent() - reports.missing.keys()
        self._send(evaluator, evaluator.step(self._cluster.replicas.values(), reports, monotonic()))
        for reload in evaluator.take_reloads():
            self._background.start(self._reload(reload))
        self._changes.log_changes(self.snapshot)
        self._file.write(self.snapshot)

    def _apply(self, supervisor: SupervisorState) -> None:
        settings, now = self._settings.current, monotonic()
        quote, on_demand = not settings.tenants, settings.loading.on_demand
        advice = routing_advice(self.snapshot, supervisor.restarting, now, quote, on_demand)
        self._admission.set_health(advice)
        if settings.aliases:
            self._note_proven()
            self.only_failing = only_failing(self.snapshot, now)
        self._ticked.set()
        self._ticked = asyncio.Event()

    async def _reload(self, order: ReloadOrder) -> None:
        (address, name, spared, healing), succeeded = order, False
        try:
            if self.control:
                succeeded = await self.control.reload(address, name, spared)
        finally:
            healing.end(name, succeeded, monotonic())

    def _note_proven(self) -> None:
        """A reload makes a model cold for a moment, which must not move an alias's callers."""
        self.proven = {
            key
            for replica in self.snapshot.replicas.values()
            for key, health in replica.models.items()
            if (health.ready and health.warm) or (key in self.proven and not health.down)
        }

    def _send(self, evaluator: HealthEvaluator, orders: list[ProbeOrder]) -> None:
        async def probe(order: ProbeOrder) -> None:
            try:
                result = await self._prober.run(order)
            except Exception:  # otherwise the model would never be probed again
                log.exception("a probe could not be sent")
                result = ProbeResult(Outcome.NOT_RUN, error="the gateway has a bug; see its log")
            self._send(evaluator, evaluator.probe_ended(order, result, monotonic()))

        for order in orders:
            if order.routine and self.control and self.control.rests(order.tracker.model.name):
                order.tracker.running = None
            else:
                self._background.start(probe(order))

    def _merged(self, by_worker: Iterable[Any]) -> Reports:
        required = self._settings.current.shm.mode == "required"
        reports = Reports(shm=required, unresolved=self._cluster.unresolved)
        for report in by_worker:
            for address, key, fields in report["observations"]:
                seen = Observations(**fields)
                if (first := reports.observations.setdefault((address, key), seen)) is not seen:
                    first.add(seen)
            for name, at in report["asked_at"].items():
                reports.asked_at[name] = max(at, reports.asked_at.get(name, 0.0))
            reports.waiting_callers.update(report["waiting_callers"])
            reports.shm |= report["shm"]
            reports.problem = reports.problem or report["problem"]
        return reports

    def gauges(self) -> HealthGauges:
        replicas = self.snapshot.replicas.items()
        return HealthGauges(
            not self.why_not_ready(),
            [(address, replica.up) for address, replica in replicas],
            [(h.name, a, h.state) for a, replica in replicas for h in replica.newest().values()],
            [(h.name, h.version, a, h.state) for a, r in replicas for h in r.models.values()],
            _STATES,
        )
