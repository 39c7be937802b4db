"""Makes the verdict from all workers' evidence and Triton's counters, and starts the probes.

One worker at a time does this, so that a model gets one probe at a time, each change is
logged once, and every worker gives the same answer.
"""

from dataclasses import dataclass
from time import monotonic

from gateway.config.settings import Settings
from gateway.health import changes, schedule
from gateway.health.prober import Prober
from gateway.health.snapshot import ReplicaHealth, Verdict
from gateway.health.state import ModelHealth, Probing, Rules
from gateway.health.tracker import Watch
from gateway.routing.observations import Evidence
from gateway.runtime.background import Background
from gateway.tensors.model import Model
from gateway.triton.cluster import Fleet
from gateway.triton.replica import Replica


@dataclass(slots=True)
class Reports:
    """What the workers say, put together."""

    evidence: dict[tuple[str, str], Evidence]
    asked_at: dict[str, float]  # the last /health/deep for each model; "" for all
    sharing: bool
    problem: str


class Judge:
    def __init__(self, settings: Settings, fleet: Fleet, prober: Prober, verdict: Verdict) -> None:
        """`verdict` is the last one of the judge before, whose work this one continues."""
        self.verdict = verdict
        self._settings = settings
        self._fleet = fleet
        self._prober = prober
        self._watches: dict[str, dict[str, Watch]] = {}  # by replica and model
        self._changes = changes.ChangeLog(verdict)
        self._background = Background()

    async def close(self) -> None:
        await self._background.close()

    def step(self, reports: Reports) -> None:
        now, verdict = monotonic(), self.verdict
        replicas = [replica for replica in self._fleet.replicas.values() if replica.looked_at]
        self._watches = {r.address: self._follow(r, now) for r in replicas if r.up}
        for watches in self._watches.values():
            self._update(watches, reports, now)
            self._start_probes(watches, reports, now)
        verdict.replicas = {r.address: self._sum_up(r, reports, now) for r in replicas}
        for name, why in self._fleet.unresolved.items():
            verdict.replicas[name] = ReplicaHealth(problem=why)
        verdict.unheld = schedule.unheld([w for r in self._watches.values() for w in r.values()])
        required = self._settings.health.required_models
        verdict.not_ready = verdict.why_not_ready(required) or reports.problem
        self._changes.note(verdict)

    def _follow(self, replica: Replica, now: float) -> dict[str, Watch]:
        """A watch for each model that the replica has now."""
        known = self._watches.get(replica.address, {})
        last = self.verdict.replicas.get(replica.address, ReplicaHealth())
        watches = {}
        for name, versions in replica.catalog.models.items():
            model, watch = versions[""], known.get(name)
            if watch is None:
                inherited = last.models.get(name) if last.up else None
                watch = self._watch(replica, model, now, inherited)
            elif not watch.same_triton(replica):
                watch = self._watch(replica, model, now)
            elif watch.reloaded(model):
                was_ready = watch.health.ready
                watch = self._watch(replica, model, now)
                watch.health.answers = was_ready  # a new version is no reason to turn unready
            watches[name] = watch
        return watches

    def _watch(
        self, replica: Replica, model: Model, now: float, health: ModelHealth | None = None
    ) -> Watch:
        rules = self._rules(replica, model)
        if health is None:
            health = ModelHealth(Probing.UNTRIED, now, late=not self.verdict.not_ready)
            if self._settings.for_model(model.name).probe == "off":
                health.probing = Probing.OFF
            elif rules.step and not rules.supplied:
                health.probing = Probing.INDIRECT
            elif model.mixes_requests:
                health.trial_since = now
            if replica.catalog.counters[model.name].executions:
                health.progress_at = now  # others may be using it: look before probing
        return Watch(replica, model, rules, health)

    def _rules(self, replica: Replica, model: Model) -> Rules:
        health = self._settings.health
        hung_after_ms = self._settings.for_model(model.name).hung_after_ms or health.hung_after_ms
        return Rules(
            interval=health.probe_interval_ms / 1000,
            hung_after=hung_after_ms / 1000 if hung_after_ms else None,
            restart_after=health.restart_after_ms / 1000,
            instances=model.instances,
            may_wait_idle=model.sequence_idle + model.batch_delay,
            supplied=self._prober.supplied(model.name) is not None,
            ensemble=bool(model.steps),
            step=any(model.name in other[""].steps for other in replica.catalog.models.values()),
        )

    def _update(self, watches: dict[str, Watch], reports: Reports, now: float) -> None:
        served = {step for w in watches.values() if w.health.serves for step in w.model.steps}
        for name, watch in watches.items():
            evidence = reports.evidence.get((watch.replica.address, name), Evidence())
            watch.update(evidence, name in served, now)
        # An ensemble may be waiting only for a slow request that went straight to its step.
        for watch in watches.values():
            relatives = schedule.relatives_of(watch, watches.values()) if watch.health.down else ()
            for other in relatives:
                deadline = max(watch.health.last_deadline, other.evidence.last_deadline)
                watch.health.last_deadline = deadline

    def _start_probes(self, watches: dict[str, Watch], reports: Reports, now: float) -> None:
        for watch in watches.values():
            asked_at = max(reports.asked_at.get(name, 0.0) for name in ("", *watch.family))
            if schedule.may_probe(watch, watches.values(), asked_at, now):
                share = reports.sharing and asked_at > watch.health.probe_began
                watch.probe_sent = now
                watch.probe = self._background.start(self._prober.round(watch, share))

    def _sum_up(self, replica: Replica, reports: Reports, now: float) -> ReplicaHealth:
        result = ReplicaHealth(replica.up, replica.problem)
        if not replica.up:
            for name in replica.catalog.models:
                result.models[name] = ModelHealth(Probing.UNTRIED, 0, reason="its replica is down")
            if self._frozen_too_long(replica, reports, now):
                result.needs_restart = f"Triton is frozen: {replica.problem}"
            return result
        for name, watch in self._watches[replica.address].items():
            health = result.models[name] = watch.health
            if health.needs_restart(watch.rules, now):
                result.needs_restart = f'model "{name}" is {health.state}: {health.reason}'
        return result

    def _frozen_too_long(self, replica: Replica, reports: Reports, now: float) -> bool:
        if replica.frozen_since is None:
            return False
        patience = self._settings.health.restart_after_ms / 1000
        deadlines = [
            evidence.last_deadline
            for (address, _), evidence in reports.evidence.items()
            if address == replica.address
        ]
        return now >= max([replica.frozen_since + patience, *deadlines])
