"""Runs in every worker: reports its observations, and applies the evaluator's HealthSnapshot."""

import asyncio
import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import Any

from gateway.admission.controller import AdmissionController
from gateway.config.live import LiveSettings
from gateway.health.evaluator import HealthEvaluator, Reports
from gateway.health.prober import Prober
from gateway.health.snapshot import HealthSnapshot
from gateway.health.state import ModelHealth, ProbeStatus, State
from gateway.routing.inflight import InflightAttempts
from gateway.routing.observations import Observations
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.health_gauges import HealthGauges
from gateway.triton.cluster import Cluster
from gateway.triton.shm.registry import ShmRegistry

_TICK = 0.1
_STATES = [state.value for state in State]


class HealthMonitor:
    def __init__(
        self,
        settings: LiveSettings,
        state_dir: SharedStateDir,
        cluster: Cluster,
        admission: AdmissionController,
        inflight: InflightAttempts,
        shm: ShmRegistry,
        prober: Prober,
    ) -> None:
        self.snapshot = HealthSnapshot()
        self.draining = False
        self._settings = settings
        self._state_dir = state_dir
        self._cluster = cluster
        self._admission = admission
        self._inflight = inflight
        self._shm = shm
        self._prober = prober
        self._evaluator: HealthEvaluator | None = None
        self._published: Any = None
        self._asked_at: dict[str, float] = {}
        self._ticked = asyncio.Event()
        self._background = BackgroundTasks()

    def start(self) -> None:
        self._background.repeat(_TICK, self._tick)

    async def close(self) -> None:
        await self._background.close()
        if self._evaluator:
            await self._evaluator.close()

    def why_not_ready(self) -> str:
        return "shutting down" if self.draining else self.snapshot.not_ready or self._own_problem()

    async def probe_now(self, name: str, timeout: float) -> set[tuple[str, str]]:
        """Probes the model `name`, or all if it is "". A step is probed through its ensembles.

        Returns the (replica, model) pairs that did not pass.
        """
        asked_at = self._asked_at[name] = monotonic()

        def each() -> Iterator[tuple[tuple[str, str], ModelHealth]]:
            for model in self.snapshot.names():
                known = self._cluster.known(model)
                if name not in ("", model, *(known.steps if known else ())):
                    continue
                yield from (((a, model), health) for a, health in self.snapshot.of(model).items())

        def not_evaluated_yet() -> bool:
            """The model was loaded a moment ago, and is not in the snapshot yet."""
            return bool(name and self._cluster.holders(name) and not self.snapshot.of(name))

        def pending(address: str, health: ModelHealth) -> bool:
            if health.state == State.ABSENT:
                return self.snapshot.replicas[address].up
            accepted = health.probe_status == ProbeStatus.ACCEPTED
            return accepted and not health.down and health.probe_began < asked_at

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._ticked.wait()
                while not_evaluated_yet() or any(pending(key[0], health) for key, health in each()):
                    await self._ticked.wait()
        return {k for k, h in each() if pending(k[0], h) or not h.ready or not h.last_probe_ok}

    def _own_problem(self) -> str:
        problems = [self._shm.problem(replica) for replica in self._cluster.live()]
        if not problems:
            return "no Triton is reachable"
        return f"shm.mode is required, but {problems[0]}" if all(problems) else ""

    async def _tick(self) -> None:
        self._asked_at = {n: at for n, at in self._asked_at.items() if monotonic() - at < 60}
        self._state_dir.write_worker_report(
            {
                "alive_at": int(monotonic()),
                "observations": [
                    (*key, found) for key, found in self._inflight.observations().items()
                ],
                "asked_at": self._asked_at,
                "shm": bool(self._shm.pool.regions),
                "problem": self._own_problem(),
            }
        )
        supervisor = self._state_dir.read("supervisor") or {}
        self._prober.repository = supervisor.get("repository")
        if not self._evaluator:
            if (published := self._state_dir.read("health")) is not self._published:
                self._published, self.snapshot = published, HealthSnapshot.from_json(published)
            if self._state_dir.try_lock("health-evaluator"):
                self._evaluator = HealthEvaluator(
                    self._settings, self._cluster, self._prober, self.snapshot
                )
        if self._evaluator:
            self._evaluator.step(self._reports())
            self._state_dir.write("health", self.snapshot)
        self._apply(restarting=supervisor.get("restarting", False))
        self._ticked.set()
        self._ticked = asyncio.Event()

    def _reports(self) -> Reports:
        reports = Reports({}, {}, self._settings.current.shm.mode == "required", "")
        for report in self._state_dir.worker_reports().values():
            for address, name, fields in report["observations"]:
                found = Observations(**fields)
                reports.observations[address, name] = found.merged(
                    reports.observations.get((address, name), found)
                )
            for name, at in report["asked_at"].items():
                reports.asked_at[name] = max(at, reports.asked_at.get(name, 0.0))
            reports.shm |= report["shm"]
            reports.problem = reports.problem or report["problem"]
        return reports

    def _apply(self, restarting: bool) -> None:
        unhealthy = {
            (address, name): f"{health.state}: {health.reason}"
            if health.down
            else "unavailable while Triton is restarted"
            for address, replica in self.snapshot.replicas.items()
            for name, health in replica.models.items()
            if health.down or restarting
        }
        self._admission.set_health(unhealthy, set(self.snapshot.not_paused))

    def gauges(self) -> HealthGauges:
        replicas = self.snapshot.replicas.items()
        return HealthGauges(
            not self.why_not_ready(),
            [(address, replica.up) for address, replica in replicas],
            [(name, a, health.state) for a, r in replicas for name, health in r.models.items()],
            _STATES,
        )
