"""Builds the HealthSnapshot from all workers' reports and Triton's counters, and starts probes.

Only one worker at a time runs the evaluator. So a model gets one probe at a time, each change is
logged once, and every worker gives the same answer.
"""

from dataclasses import dataclass
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.health import changes, schedule
from gateway.health.prober import Prober
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import HealthRules, ModelHealth, ProbeStatus
from gateway.health.tracker import ModelTracker
from gateway.routing.observations import Observations
from gateway.runtime.background import BackgroundTasks
from gateway.tensors.model import Model
from gateway.triton.cluster import Cluster
from gateway.triton.replica import Replica


@dataclass(slots=True)
class Reports:
    """The reports of all workers, merged."""

    observations: dict[tuple[str, str], Observations]
    asked_at: dict[str, float]  # when /health/deep last asked for each model; "" means all
    shm: bool  # probes for /health/deep must use shared memory
    problem: str  # why some worker is not ready


class HealthEvaluator:
    def __init__(
        self, settings: LiveSettings, cluster: Cluster, prober: Prober, snapshot: HealthSnapshot
    ) -> None:
        """`snapshot` is the previous evaluator's last result. This one continues from it."""
        self.snapshot = snapshot
        self._settings = settings
        self._cluster = cluster
        self._prober = prober
        self._trackers: dict[str, dict[str, ModelTracker]] = {}  # by replica and model
        self._evaluated_with: Settings | None = None  # only to notice a change
        self._changes = changes.ChangeLog(snapshot)
        self._background = BackgroundTasks()

    async def close(self) -> None:
        await self._background.close()

    def step(self, reports: Reports) -> None:
        now, snapshot = monotonic(), self.snapshot
        replicas = [replica for replica in self._cluster.replicas.values() if replica.polled_at]
        self._trackers = {r.address: self._trackers_for(r, now) for r in replicas if r.up}
        self._evaluated_with = self._settings.current
        for trackers in self._trackers.values():
            self._update(trackers, reports, now)
            self._start_probes(trackers, reports, now)
        snapshot.replicas = {r.address: self._replica_health(r, reports, now) for r in replicas}
        for name, why in self._cluster.unresolved.items():
            snapshot.replicas[name] = ReplicaHealth(problem=why)
        snapshot.not_paused = schedule.not_paused(
            [t for r in self._trackers.values() for t in r.values()]
        )
        required = self._settings.current.health.required_models
        snapshot.not_ready = snapshot.why_not_ready(required) or reports.problem
        self._changes.log_changes(snapshot)

    def _trackers_for(self, replica: Replica, now: float) -> dict[str, ModelTracker]:
        """Returns a tracker for each model that the replica has now, reusing the valid ones."""
        known = self._trackers.get(replica.address, {})
        last = self.snapshot.replicas.get(replica.address, ReplicaHealth())
        trackers = {}
        for name, versions in replica.catalog.models.items():
            model, tracker = versions[""], known.get(name)
            if tracker is None:
                inherited = last.models.get(name) if last.up else None
                tracker = self._new_tracker(replica, model, now, inherited)
            elif not tracker.same_triton(replica):
                tracker = self._new_tracker(replica, model, now)
            elif tracker.reloaded(model) or self._probe_changed(name):
                was_ready = tracker.health.ready
                tracker = self._new_tracker(replica, model, now)
                tracker.health.answers = was_ready  # a reload must not make the gateway unready
            elif self._evaluated_with is not self._settings.current:
                tracker.rules = self._rules(replica, model)
            trackers[name] = tracker
        return trackers

    def _probe_changed(self, name: str) -> bool:
        before, now = self._evaluated_with, self._settings.current
        if before is None or before is now:
            return False
        # Compare as text, because a probe may hold NaN, which is unequal to itself.
        return repr(before.for_model(name).probe) != repr(now.for_model(name).probe)

    def _new_tracker(
        self, replica: Replica, model: Model, now: float, health: ModelHealth | None = None
    ) -> ModelTracker:
        rules = self._rules(replica, model)
        if health is None:
            health = ModelHealth(ProbeStatus.UNTRIED, now, late=not self.snapshot.not_ready)
            if self._settings.current.for_model(model.name).probe == "off":
                health.probe_status = ProbeStatus.OFF
            elif rules.step and not rules.supplied:
                health.probe_status = ProbeStatus.INDIRECT
            elif model.mixes_requests:
                health.isolated_since = now
            if replica.catalog.counters[model.name].executions:
                health.progress_at = now  # other clients may be using it, so wait before probing
        return ModelTracker(replica, model, rules, health)

    def _rules(self, replica: Replica, model: Model) -> HealthRules:
        health = self._settings.current.health
        hung_after_ms = (
            self._settings.current.for_model(model.name).hung_after_ms or health.hung_after_ms
        )
        return HealthRules(
            interval=health.probe_interval_ms / 1000,
            hung_after=hung_after_ms / 1000 if hung_after_ms else None,
            restart_after=health.restart_after_ms / 1000,
            instances=model.instances,
            may_wait_idle=model.sequence_idle + model.batch_delay,
            supplied=self._prober.supplied(model.name) is not None,
            ensemble=bool(model.steps),
            step=any(model.name in other[""].steps for other in replica.catalog.models.values()),
        )

    def _update(self, trackers: dict[str, ModelTracker], reports: Reports, now: float) -> None:
        served = {step for t in trackers.values() if t.health.serves for step in t.model.steps}
        for name, tracker in trackers.items():
            observations = reports.observations.get((tracker.replica.address, name), Observations())
            tracker.update(observations, name in served, now)
        # An ensemble may look hung only because a slow request went straight to one of its steps.
        # So a restart also waits for the deadlines of requests to its batch peers.
        for tracker in trackers.values():
            batch_peers = (
                schedule.batch_peers_of(tracker, trackers.values()) if tracker.health.down else ()
            )
            for other in batch_peers:
                deadline = max(tracker.health.last_deadline, other.observations.last_deadline)
                tracker.health.last_deadline = deadline

    def _start_probes(
        self, trackers: dict[str, ModelTracker], reports: Reports, now: float
    ) -> None:
        for tracker in trackers.values():
            asked_at = max(reports.asked_at.get(name, 0.0) for name in ("", *tracker.batch_group))
            if schedule.may_probe(tracker, trackers.values(), asked_at, now):
                force_shm = reports.shm and asked_at > tracker.health.probe_began
                tracker.probe_sent = now
                tracker.probe = self._background.start(self._prober.round(tracker, force_shm))

    def _replica_health(self, replica: Replica, reports: Reports, now: float) -> ReplicaHealth:
        result = ReplicaHealth(replica.up, replica.problem)
        if not replica.up:
            for name in replica.catalog.models:
                result.models[name] = ModelHealth(
                    ProbeStatus.UNTRIED, 0, reason="its replica is down"
                )
            if self._frozen_too_long(replica, reports, now):
                result.needs_restart = f"Triton is frozen: {replica.problem}"
            return result
        for name, tracker in self._trackers[replica.address].items():
            health = result.models[name] = tracker.health
            if health.needs_restart(tracker.rules, now):
                result.needs_restart = f'model "{name}" is {health.state}: {health.reason}'
        return result

    def _frozen_too_long(self, replica: Replica, reports: Reports, now: float) -> bool:
        if replica.frozen_since is None:
            return False
        restart_after = self._settings.current.health.restart_after_ms / 1000
        deadlines = [
            observations.last_deadline
            for (address, _), observations in reports.observations.items()
            if address == replica.address
        ]
        return now >= max([replica.frozen_since + restart_after, *deadlines])
