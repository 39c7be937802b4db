"""Each worker's part in health: it reports its evidence, and acts on the judge's verdict."""

import asyncio
import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import Any

from prometheus_client.core import GaugeMetricFamily

from gateway.admission.controller import Gates
from gateway.config.settings import Settings
from gateway.health.evaluator import Judge, Reports
from gateway.health.prober import Prober
from gateway.health.snapshot import Verdict
from gateway.health.state import ModelHealth, Probing, State
from gateway.routing.inflight import Flights
from gateway.routing.observations import Evidence
from gateway.runtime.background import Background
from gateway.runtime.state_dir import Runtime
from gateway.triton.cluster import Fleet
from gateway.triton.shm.registry import Sharing

_TICK = 0.1


class Monitor:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        fleet: Fleet,
        gates: Gates,
        flights: Flights,
        sharing: Sharing,
        prober: Prober,
    ) -> None:
        self.verdict = Verdict()
        self.draining = False
        self._settings = settings
        self._runtime = runtime
        self._fleet = fleet
        self._gates = gates
        self._flights = flights
        self._sharing = sharing
        self._prober = prober
        self._judge: Judge | None = None
        self._note: Any = None
        self._asked_at: dict[str, float] = {}
        self._ticked = asyncio.Event()
        self._background = Background()

    def start(self) -> None:
        self._background.repeat(_TICK, self._tick)

    async def close(self) -> None:
        await self._background.close()
        if self._judge:
            await self._judge.close()

    def why_not_ready(self) -> str:
        return "shutting down" if self.draining else self.verdict.not_ready or self._own_problem()

    async def probe_now(self, name: str, timeout: float) -> set[tuple[str, str]]:
        """Probes one model, or all for ""; a step through its ensembles.

        Returns the replicas and models that did not pass.
        """
        asked_at = self._asked_at[name] = monotonic()

        def each() -> Iterator[tuple[tuple[str, str], ModelHealth]]:
            for model in self.verdict.names():
                known = self._fleet.known(model)
                if name not in ("", model, *(known.steps if known else ())):
                    continue
                yield from (((a, model), health) for a, health in self.verdict.of(model).items())

        def unjudged() -> bool:
            """Loaded a moment ago."""
            return bool(name and self._fleet.holders(name) and not self.verdict.of(name))

        def pending(address: str, health: ModelHealth) -> bool:
            if health.state == State.ABSENT:
                return self.verdict.replicas[address].up
            accepted = health.probing == Probing.ACCEPTED
            return accepted and not health.down and health.probe_began < asked_at

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._ticked.wait()
                while unjudged() or any(pending(key[0], health) for key, health in each()):
                    await self._ticked.wait()
        return {k for k, h in each() if pending(k[0], h) or not h.ready or not h.last_probe_ok}

    def _own_problem(self) -> str:
        problems = [self._sharing.problem(replica) for replica in self._fleet.live()]
        if not problems:
            return "no Triton is reachable"
        return f"shm.mode is required, but {problems[0]}" if all(problems) else ""

    async def _tick(self) -> None:
        self._asked_at = {n: at for n, at in self._asked_at.items() if monotonic() - at < 60}
        self._runtime.post_as_worker(
            {
                "alive_at": int(monotonic()),
                "evidence": [(*key, found) for key, found in self._flights.evidence().items()],
                "asked_at": self._asked_at,
                "sharing": bool(self._sharing.pool.regions),
                "problem": self._own_problem(),
            }
        )
        supervisor = self._runtime.read("supervisor") or {}
        self._prober.repository = supervisor.get("repository")
        if not self._judge:
            if (note := self._runtime.read("verdict")) is not self._note:
                self._note, self.verdict = note, Verdict.from_note(note)
            if self._runtime.try_lock("judge"):
                self._judge = Judge(self._settings, self._fleet, self._prober, self.verdict)
        if self._judge:
            self._judge.step(self._reports())
            self._runtime.post("verdict", self.verdict)
        self._apply(restarting=supervisor.get("restarting", False))
        self._ticked.set()
        self._ticked = asyncio.Event()

    def _reports(self) -> Reports:
        reports = Reports({}, {}, self._settings.shm.mode == "required", "")
        for note in self._runtime.worker_notes().values():
            for address, name, fields in note["evidence"]:
                found = Evidence(**fields)
                reports.evidence[address, name] = found.merged(
                    reports.evidence.get((address, name), found)
                )
            for name, at in note["asked_at"].items():
                reports.asked_at[name] = max(at, reports.asked_at.get(name, 0.0))
            reports.sharing |= note["sharing"]
            reports.problem = reports.problem or note["problem"]
        return reports

    def _apply(self, restarting: bool) -> None:
        sick = {
            (address, name): f"{health.state}: {health.reason}"
            if health.down
            else "unavailable while Triton is restarted"
            for address, replica in self.verdict.replicas.items()
            for name, health in replica.models.items()
            if health.down or restarting
        }
        self._gates.set_health(sick, set(self.verdict.unheld))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The metrics that are the same in every worker."""
        ready = GaugeMetricFamily("gateway_ready", "1 if the readiness probe passes.")
        ready.add_metric([], not self.why_not_ready())
        up = GaugeMetricFamily("gateway_replica_up", "1 if Triton answers.", labels=["replica"])
        states = GaugeMetricFamily(
            "gateway_model_health",
            "1 for the state that a model is in on a replica.",
            labels=["model", "replica", "state"],
        )
        for address, replica in self.verdict.replicas.items():
            up.add_metric([address], replica.up)
            for name, health in replica.models.items():
                for state in State:
                    states.add_metric([name, address, state.value], health.state == state)
        yield from (ready, up, states)
