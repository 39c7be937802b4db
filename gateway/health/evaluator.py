"""The rules of health, as a machine with no I/O: facts go in, and states and probes come out.

One worker at a time runs it. So a model gets one probe at a time, each change is logged once, and
every worker gives the same answer.

    tracker_set.py  follows loads, reloads and restarts, with one tracker for each model
    tracker.py      turns one model's counters and probe results into facts
    harm.py         finds the generated probes that have broken it
    state.py        turns those facts into its state
    schedule.py     says which probe it is due
    batch_group.py  says when that probe can go without hurting a caller
    cover.py        says which models an alias can do without
    healing.py      says whether a sick model is reloaded, or Triton restarted
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from gateway.config.live import LiveSettings
from gateway.health import explain
from gateway.health.batch_group import BatchGroup
from gateway.health.cover import Cover
from gateway.health.healing import Healing, ReloadOrder, working_steps
from gateway.health.probes import ProbeResult
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import HUNG_AFTER_AT_MOST, Cause, ModelHealth, State
from gateway.health.tracker import ModelTracker, ProbeOrder, ReplicaView
from gateway.health.tracker_set import ReplicaTrackers, TrackerSet
from gateway.routing.observations import Observations
from gateway.tensors.model import model_key

_RELOAD_WAITS_AT_MOST = 60.0  # for callers' deadlines, however long those are


@dataclass(slots=True)
class Reports:
    """What all the workers report, merged."""

    observations: dict[tuple[str, str], Observations] = field(default_factory=dict)
    asked_at: dict[str, float] = field(default_factory=dict)  # by /health/deep; "" is every model
    waiting_callers: set[str] = field(default_factory=set)  # the keys of paused models
    shm: bool = False  # shared memory is in use or required
    problem: str = ""  # why some worker is not ready
    unresolved: dict[str, str] = field(default_factory=dict)  # names with no address, and why
    may_reload: bool = False  # the gateway may load models unasked
    may_be_absent: set[str] = field(default_factory=set)
    missing: dict[str, list[str]] = field(default_factory=dict)  # see `why_not_ready`


class HealthEvaluator:
    def __init__(self, settings: LiveSettings, snapshot: HealthSnapshot) -> None:
        """`snapshot` is the last one of the previous evaluator, whose work this one continues."""
        self.snapshot = snapshot
        self._settings = settings
        self._trackers = TrackerSet(settings, snapshot)
        self._healing: dict[str, tuple[int, Healing]] = {}  # by replica, with its epoch
        self._reloads: list[ReloadOrder] = []
        self._reports = Reports()

    def step(
        self, replicas: Collection[ReplicaView], reports: Reports, now: float
    ) -> list[ProbeOrder]:
        """Updates the snapshot, and returns the probes to send."""
        snapshot, self._reports = self.snapshot, reports
        replicas = [replica for replica in replicas if replica.polled_at]
        self._healing = {each.address: self._healing_of(each) for each in replicas if each.up}
        self._trackers.follow([(r, self._healing[r.address][1]) for r in replicas if r.up], now)
        up = self._trackers.by_replica.values()
        for followed in up:
            self._update(followed, now)
        groups = {id(g): g for each in up for g in each.groups.values()}
        orders = [order for group in groups.values() for order in self._start_probes(group, now)]

        summed = {replica.address: self._sum_up(replica, now) for replica in replicas}
        summed |= {name: ReplicaHealth(problem=why) for name, why in reports.unresolved.items()}
        for address, replica in summed.items():
            last = snapshot.replicas.get(address)
            replica.since = last.since if last and last.up == replica.up else now
        snapshot.replicas, snapshot.evaluated_at = summed, int(now)
        settings = self._settings.current
        why = snapshot.why_not_ready(
            settings.health.required_models,
            settings.aliases,
            reports.may_be_absent,
            settings.loading.on_demand,
            reports.missing,
        )
        snapshot.not_ready = why or reports.problem
        return orders

    def take_reloads(self) -> list[ReloadOrder]:
        reloads, self._reloads = self._reloads, []
        return reloads

    def _healing_of(self, replica: ReplicaView) -> tuple[int, Healing]:
        known = self._healing.get(replica.address)
        return known if known and known[0] == replica.epoch else (replica.epoch, Healing())

    def probe_ended(self, order: ProbeOrder, result: ProbeResult, now: float) -> list[ProbeOrder]:
        """Returns the probes that can follow at once."""
        tracker = order.tracker
        following = tracker.probe_ended(order, result, now)
        group = self._trackers.by_replica.get(
            tracker.replica.address, ReplicaTrackers()
        ).groups.get(tracker)
        if group is None:  # the model has been reloaded since, or its replica has gone
            return []
        group.probe_ended(order, now)
        if following:
            return [following]
        return [] if order.routine else self._start_probes(group, now)

    def _update(self, followed: ReplicaTrackers, now: float) -> None:
        trackers, observations = followed.trackers.values(), self._reports.observations
        working = [each for each in trackers if each.model.steps and each.health.ready]
        working = [each for each in working if each.health.serves or each.health.probes.sample]
        served = {step for ensemble in working for step in ensemble.model.steps}
        for key, tracker in followed.trackers.items():
            seen = observations.get((tracker.replica.address, key)) or Observations()
            tracker.update(seen, key in served, now)
        # An ensemble may be waiting only for a slow request that went straight to its step.
        for tracker in [each for each in trackers if each.health.down or each.health.was_hung]:
            members = followed.groups[tracker].members
            latest, health = max(each.seen.last_deadline for each in members), tracker.health
            # A reload lets the requests inside finish. A first probe may be loading weights.
            gentle = self._reports.may_reload and (health.probes.ended or health.serves)
            patience = _RELOAD_WAITS_AT_MOST if gentle else HUNG_AFTER_AT_MOST
            health.last_deadline = min(latest, (health.broken_since or health.since) + patience)
            if health.was_hung and health.needs_restart(tracker.rules, now):
                tracker.is_to_be_healed(now)

    def _start_probes(self, group: BatchGroup, now: float) -> list[ProbeOrder]:
        reports = self._reports

        def asked_at(tracker: ModelTracker) -> float:
            if not reports.asked_at:
                return 0.0
            return max(reports.asked_at.get(name, 0.0) for name in ("", *tracker.model.names))

        return group.start_probes(asked_at, reports.waiting_callers, reports.shm, now)

    def _sum_up(self, replica: ReplicaView, now: float) -> ReplicaHealth:
        result = ReplicaHealth(replica.up, replica.problem)
        if not replica.up:
            last = self.snapshot.replicas.get(replica.address)
            since = last.since if last and not last.up else now
            for key, model in replica.catalog.by_key.items():
                result.models[key] = ModelHealth(
                    model.name, model.version, 0, State.ABSENT, Cause.REPLICA_DOWN, since
                )
                result.models[key].returning = True
            if self._frozen_too_long(replica, now):
                result.needs_restart = f"Triton is frozen: {replica.problem}"
            return result
        trackers = self._trackers.by_replica[replica.address].trackers
        result.models = {key: tracker.health for key, tracker in trackers.items()}
        healing = self._healing[replica.address][1]
        in_vain = list(healing.in_vain(result.models, now))
        for reload in healing.reloads.values():
            if reload.ended_at is None:  # it is sick until it is back
                sick = reload.sick
                result.models.setdefault(model_key(sick.name, sick.version), sick)
        broken = [t.health for t in trackers.values() if t.health.needs_restart(t.rules, now)]
        if broken or in_vain:
            result.needs_restart = self._heal(replica, result, broken, in_vain, now)
        return result

    def _heal(
        self,
        replica: ReplicaView,
        found: ReplicaHealth,
        broken: list[ModelHealth],
        in_vain: list[ModelHealth],
        now: float,
    ) -> str:
        """Orders a reload where that may help. Returns why Triton must restart, if it must."""
        healing, models = self._healing[replica.address][1], found.models.values()
        settings = self._settings.current
        loadable = self._reports.may_be_absent if settings.loading.on_demand else ()
        cover = Cover(settings.aliases, [*models, *in_vain], loadable)
        serving, incurable = {each.name for each in models if each.ready}, list(in_vain)
        for health in sorted(broken, key=lambda each: bool(each.steps)):  # a step may be the cause
            # Triton unloads all versions at once, which a bad canary must not cause.
            if healing.busy or (cover.covers(health) and health.name in serving):
                continue
            if self._reports.may_reload and healing.begin(health, now):
                spared = working_steps(health, found.models)
                self._reloads.append(ReloadOrder(replica.address, health.name, spared, healing))
            elif health.down:  # callers' errors alone are no ground for a restart
                incurable.append(health)
        for health in incurable:
            if not (cover.covers(health) or self._spares_sequences(replica, health, now)):
                label = explain.label(health, found.newest().get(health.name, health) is health)
                tried = "; a reload did not cure it" * (health.name in healing.reloads)
                return f"{label} is {health.state}: {explain.reason(health)}{tried}"
        return ""

    def _spares_sequences(self, replica: ReplicaView, sick: ModelHealth, now: float) -> bool:
        """A restart ends other models' sequences, and a model that looks hung may only be slow."""
        if sick.state != State.HUNG or now > sick.since + HUNG_AFTER_AT_MOST:
            return False
        trackers = self._trackers.by_replica[replica.address].trackers.values()
        return any(
            each.health.serves and now < each.seen.served_at + each.model.sequence_idle
            for each in trackers
            if each.model.sequence_slots and each.health.ready
        )

    def _frozen_too_long(self, replica: ReplicaView, now: float) -> bool:
        if replica.frozen_since is None:
            return False
        restart_after = self._settings.current.health.restart_after_ms / 1000
        observations = self._reports.observations.items()
        deadlines = [seen.last_deadline for (at, _), seen in observations if at == replica.address]
        latest = min(max(deadlines, default=0.0), replica.frozen_since + HUNG_AFTER_AT_MOST)
        return now >= max(replica.frozen_since + restart_after, latest)
