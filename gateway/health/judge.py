"""Weighs all workers' evidence and Triton's counters, and decides when to probe.

One worker at a time does this, so that a model gets one probe at a time, each change is
logged once, and every worker gives the same answer.
"""

import asyncio
import logging
from dataclasses import dataclass
from time import monotonic

from gateway.background import Background
from gateway.dispatch.evidence import Evidence
from gateway.health.prober import Prober
from gateway.health.state import ModelHealth, Probing, Rules, State
from gateway.health.verdict import ReplicaHealth, Verdict
from gateway.logs import fields, log
from gateway.protocol.model import Model
from gateway.settings import Settings
from gateway.triton.catalog import Counters
from gateway.triton.fleet import Fleet
from gateway.triton.replica import Replica

_NOTICE = 0.25  # for every worker to see that callers are to be held
_LONGEST_TRIAL = 1.5
_BACKLOG = 1.0  # seconds of queue at a step that explain its ensemble's wait


@dataclass(slots=True)
class Reports:
    """What the workers say, put together."""

    evidence: dict[tuple[str, str], Evidence]
    asked_at: dict[str, float]  # the last /health/deep for each model; "" for all
    sharing: bool
    problem: str


@dataclass(slots=True)
class _Watch:
    model: Model
    rules: Rules
    counters: Counters
    epoch: int
    probe: asyncio.Task[None] | None = None
    probe_sent: float = 0.0

    @property
    def probing(self) -> bool:
        return self.probe is not None and not self.probe.done()


class Judge:
    def __init__(self, settings: Settings, fleet: Fleet, prober: Prober, verdict: Verdict) -> None:
        """`verdict` is the last one of the judge before, whose work this one continues."""
        self.verdict = verdict
        self._settings = settings
        self._fleet = fleet
        self._prober = prober
        self._watches: dict[tuple[str, str], _Watch] = {}
        self._background = Background()

    async def close(self) -> None:
        await self._background.close()

    def step(self, reports: Reports) -> None:
        now, before = monotonic(), self.verdict.replicas
        self.verdict.replicas = {
            address: self._judge_replica(replica, before.get(address), reports, now)
            for address, replica in self._fleet.replicas.items()
        } | {name: ReplicaHealth(problem=why) for name, why in self._fleet.unresolved.items()}
        for address, name in list(self._watches):
            if name not in self.verdict.replicas.get(address, ReplicaHealth()).models:
                del self._watches[address, name]
        held = {
            member
            for (address, name), watch in self._watches.items()
            if self.verdict.replicas[address].models[name].trial_since is not None
            for member in _family(watch.model)
        }
        models = {watch.model.name: watch.model for watch in self._watches.values()}
        self.verdict.unheld = [n for n, model in models.items() if held.isdisjoint(_family(model))]
        why = self.verdict.why_not_ready(self._settings.health.required_models) or reports.problem
        if bool(why) != bool(self.verdict.not_ready):
            log.log(
                logging.WARNING if why else logging.INFO, f"not ready: {why}" if why else "ready"
            )
        self.verdict.not_ready = why

    def _judge_replica(
        self, replica: Replica, before: ReplicaHealth | None, reports: Reports, now: float
    ) -> ReplicaHealth:
        earlier = before.models if before else {}
        result = ReplicaHealth(replica.up, replica.problem)
        if replica.up != (before.up if before else None):
            _log_replica(replica)
        for name, versions in replica.catalog.models.items():
            health = earlier.get(name)
            was = health.state if health else State.ABSENT
            if replica.up:
                health = self._judge_model(replica, versions[""], health, reports, now)
                if health.needs_restart(self._watches[replica.address, name].rules, now):
                    result.needs_restart = f'model "{name}" is {health.state}: {health.reason}'
            else:
                health = ModelHealth(Probing.UNTRIED, 0.0, reason="its replica is down")
            result.models[name] = health
            if health.state != was:
                _log_model(replica, name, health.state, health.reason)
        for name in earlier.keys() - result.models.keys():
            _log_model(replica, name, State.ABSENT, "it was unloaded")
        if replica.frozen_since:
            deadlines = [
                e.last_deadline for (a, _), e in reports.evidence.items() if a == replica.address
            ]
            patience = self._settings.health.restart_after_ms / 1000
            if now >= max([replica.frozen_since + patience, *deadlines]):
                result.needs_restart = f"Triton is frozen: {replica.problem}"
        return result

    def _judge_model(
        self,
        replica: Replica,
        model: Model,
        health: ModelHealth | None,
        reports: Reports,
        now: float,
    ) -> ModelHealth:
        key, counters = (replica.address, model.name), replica.catalog.counters[model.name]
        watch = self._watches.get(key)
        same_triton = bool(
            health and health.created and (not watch or watch.epoch == replica.epoch)
        )
        reloaded = watch and (
            watch.model != model or counters.executions < watch.counters.executions
        )
        if not health or not same_triton or reloaded:
            was_ready = same_triton and health is not None and health.ready
            health = self._new_health(replica, model, now)
            health.answers = was_ready
            health.progress_at = now if counters.executions else 0.0
            watch = None
        if watch is None:
            watch = self._watches[key] = _Watch(model, self._rules(model), counters, replica.epoch)
        self._read_counters(replica, watch, health, now)
        health.update(reports.evidence.get(key, Evidence()), watch.rules, now)
        health.late &= health.state == State.ABSENT
        self._consider_probe(replica, watch, health, reports, now)
        return health

    def _new_health(self, replica: Replica, model: Model, now: float) -> ModelHealth:
        choice = self._settings.for_model(model.name).probe
        probing = Probing.OFF if choice == "off" else Probing.UNTRIED
        if choice == "auto" and _ensembles_with(replica, model.name):
            probing = Probing.INDIRECT
        health = ModelHealth(probing, now, late=not self.verdict.not_ready)
        if probing == Probing.UNTRIED and model.mixes_requests:
            health.trial_since = now
        return health

    def _rules(self, model: Model) -> Rules:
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
        )

    def _read_counters(
        self, replica: Replica, watch: _Watch, health: ModelHealth, now: float
    ) -> None:
        catalog, model = replica.catalog, watch.model
        earlier, watch.counters = watch.counters, catalog.counters[model.name]
        if watch.counters.failures > earlier.failures:
            health.saw_failures(now)
        if (executions := watch.counters.executions - earlier.executions) > 0:
            timing = catalog.timing(model)
            # A probe that used to be quick and was not has hung; that is nothing to get used to.
            only_probe = watch.probing or now - health.probe_ended < 1
            hung_probe = executions == 1 and only_probe and health.good_probes > 1
            health.saw_progress(now, timing.execution if timing and not hung_probe else 0.0)
            health.serves |= health.probing == Probing.INDIRECT and any(
                (other := self.verdict.of(name).get(replica.address)) and other.serves
                for name in _ensembles_with(replica, model.name)
            )
        elif any(t.queue > _BACKLOG for s in model.steps if (t := catalog.timings.get(s))):
            health.saw_progress(now)

    def _consider_probe(
        self, replica: Replica, watch: _Watch, health: ModelHealth, reports: Reports, now: float
    ) -> None:
        model, family = watch.model, _family(watch.model)
        if health.trial_since is not None and now - health.trial_since > _LONGEST_TRIAL:
            health.trial_since = None
            if not watch.probing:
                health.probe_ended = now
        if watch.probing:
            return
        relatives = [
            other
            for (address, _), other in self._watches.items()
            if address == replica.address and not family.isdisjoint(_family(other.model))
        ] if model.steps or health.probing == Probing.INDIRECT else [watch]  # fmt: skip
        busy = any(
            reports.evidence.get((replica.address, other.model.name), Evidence()).busy
            for other in relatives
        )
        asked_at = max(reports.asked_at.get(name, 0.0) for name in ("", *family))
        if not health.wants_probe(watch.rules, now, busy, asked_at):
            if health.state != State.ABSENT:
                health.trial_since = None
            return
        # Two ensembles that share a step could fail each other's probe.
        if any(other.probing and now - other.probe_sent < _LONGEST_TRIAL for other in relatives):
            return
        # A probe that is refused fails its whole batch, so one that may be goes in alone.
        in_doubt = health.probing != Probing.ACCEPTED or health.failures > 0
        if model.mixes_requests and in_doubt and not health.down:
            health.trial_since = health.trial_since or now
            if busy or now - health.trial_since < _NOTICE:
                return
            health.trial_since = now + model.batch_delay
        share = reports.sharing and asked_at > health.probe_began
        watch.probe_sent = now
        watch.probe = self._background.start(
            self._prober.round(replica.address, model, health, watch.rules, share)
        )


def _family(model: Model) -> set[str]:
    return {model.name, *model.steps}


def _ensembles_with(replica: Replica, step: str) -> list[str]:
    return [name for name, found in replica.catalog.models.items() if step in found[""].steps]


def _log_replica(replica: Replica) -> None:
    details = fields(replica=replica.address)
    if replica.up:
        log.info("Triton is up", extra=details)
    else:
        log.warning("Triton is not reachable: %s", replica.problem, extra=details)


def _log_model(replica: Replica, name: str, state: str, reason: str) -> None:
    level = logging.WARNING if state in (State.HUNG, State.FAILED) else logging.INFO
    details = fields(model=name, replica=replica.address, state=state)
    log.log(level, 'model "%s" is %s: %s', name, state, reason, extra=details)
