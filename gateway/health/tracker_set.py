"""Keeps a tracker for each version of each model on each replica that is up. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gateway.config.live import LiveSettings
from gateway.config.settings import Probe, Settings
from gateway.health.batch_group import BatchGroup, batch_groups
from gateway.health.healing import Healing
from gateway.health.probes import ProbeHistory
from gateway.health.samples import kinds_for
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import Cause, HealthRules, ModelHealth
from gateway.health.tracker import ModelTracker, ReplicaView
from gateway.tensors.model import Model

_MAX_UNLOADED_HISTORIES = 1024


@dataclass(slots=True)
class ReplicaTrackers:
    trackers: dict[str, ModelTracker] = field(default_factory=dict)  # by model key
    groups: dict[ModelTracker, BatchGroup] = field(default_factory=dict)
    unloaded: dict[str, ModelTracker] = field(default_factory=dict)  # those that had a fault


class TrackerSet:
    def __init__(self, settings: LiveSettings, snapshot: HealthSnapshot) -> None:
        self.by_replica: dict[str, ReplicaTrackers] = {}
        self._settings = settings
        self._snapshot = snapshot
        self._evaluated_with: Settings | None = None  # only to notice a change

    def follow(self, replicas: Iterable[tuple[ReplicaView, Healing]], now: float) -> None:
        self.by_replica = {r.address: self._follow(r, healing, now) for r, healing in replicas}
        self._evaluated_with = self._settings.current
        self._link_peers()

    def _follow(self, replica: ReplicaView, healing: Healing, now: float) -> ReplicaTrackers:
        known = self.by_replica.get(replica.address, ReplicaTrackers())
        last = self._snapshot.replicas.get(replica.address, ReplicaHealth())
        trackers = {}
        for key, model in replica.catalog.by_key.items():
            tracker = known.trackers.get(key)
            if tracker and tracker.same_triton(replica):
                if tracker.reloaded(model) or self._probe_changed(model):
                    tracker.history.forget_faults()
                    tracker = None
            elif reload := healing.under_way(model.name, now):
                # Its faults are kept, so that it is held to the probe that it used to pass.
                known.unloaded.pop(key, None)
                tracker = self._new_tracker(replica, model, now)
                tracker.health.probes.latency = reload.sick.probes.latency
                tracker.health.sticky_before_reload = reload.sick.sticky_fault
                tracker.history.tripped |= reload.sick.maybe_tripped
            else:
                unloaded = known.unloaded.pop(key, None)
                on_demand = self._settings.current.loading.on_demand  # it comes and goes unchanged
                if unloaded and unloaded.same_triton(replica) and not on_demand:
                    unloaded.history.forget_faults()  # someone has loaded it again, perhaps mended
                restarted, before = tracker is not None or not last.up, last.models.get(key)
                tracker = self._new_tracker(replica, model, now, None if restarted else before)
                tracker.health.returning |= restarted and before is not None
            trackers[key] = tracker or self._new_tracker(replica, model, now)
            if key not in last.models or tracker is None:
                # A reload or a new version is no reason to turn unready.
                newest = last.newest().get(model.name)
                trackers[key].health.answers |= bool(newest and newest.ready)
        changed = trackers != known.trackers
        if changed or self._evaluated_with is not self._settings.current:
            known = self._regroup(trackers, known)
        return known

    def _regroup(
        self, trackers: dict[str, ModelTracker], before: ReplicaTrackers
    ) -> ReplicaTrackers:
        gone = {key: each for key, each in before.trackers.items() if key not in trackers}
        unloaded = {
            key: each
            for key, each in (before.unloaded | gone).items()
            if key in self._snapshot.histories and each.history.has_faults
        }
        followed = ReplicaTrackers(trackers, unloaded=unloaded)
        steps = {step for tracker in trackers.values() for step in tracker.model.steps}
        for members in batch_groups(trackers.values()):
            group = before.groups.get(members[0])
            if not group or set(group.members) != set(members):
                paused = [g.paused_since for m in members if (g := before.groups.get(m))]
                group = BatchGroup(members)
                group.paused_since = next(filter(None, paused), None)
            shared = sum(bool(member.model.steps) for member in members) > 1
            for member in members:
                followed.groups[member] = group
                member.health.step = member.model.key in steps
                member.rules = self._rules(member.replica, member.model, shared)
        return followed

    def _probe_changed(self, model: Model) -> bool:
        before, now = self._evaluated_with, self._settings.current
        if before is None or before is now:
            return False
        # Compared as text, because a probe may hold NaN, which is unequal to itself.
        old, new = (
            (repr(each.for_model(model.name).probe), _why_no_probe(model, each))
            for each in (before, now)
        )
        return old != new

    def _new_tracker(
        self, replica: ReplicaView, model: Model, now: float, health: ModelHealth | None = None
    ) -> ModelTracker:
        if health is None:
            health = ModelHealth(model.name, model.version, now, late=not self._snapshot.not_ready)
            health.answers = self._settings.current.loading.on_demand
            if replica.catalog.counters[model.key].executions:
                health.warm, health.progress_at = True, now  # other clients may be using it now
        health.paused, health.steps = False, list(model.steps)
        history, inputs = self._snapshot.histories.get(model.key), repr(list(model.inputs.values()))
        if history is None or history.inputs != inputs:
            history = self._snapshot.histories[model.key] = ProbeHistory(inputs=inputs)
        return ModelTracker(replica, model, self._rules(replica, model), health, history)

    def _rules(self, replica: ReplicaView, model: Model, shares_steps: bool = False) -> HealthRules:
        health, own = self._settings.current.health, self._settings.current.for_model(model.name)
        hung_after_ms = own.hung_after_ms or health.hung_after_ms
        supplied = isinstance(own.probe, Probe)
        newest = replica.catalog.models[model.name][""].version == model.version
        shares_steps = shares_steps and bool(model.steps)
        return HealthRules(
            interval=health.probe_interval_ms / 1000,
            hung_after=hung_after_ms / 1000 if hung_after_ms else None,
            restart_after=health.restart_after_ms / 1000,
            # Ensembles that share steps reach the other instances with each other's probes.
            instances=1 if shares_steps else model.instances,
            may_wait_idle=model.sequence_idle + model.batch_delay,
            supplied=supplied and newest,
            supplied_input=supplied and not newest,
            shares_steps=shares_steps,
            off=_why_no_probe(model, self._settings.current),
            on_demand=self._settings.current.loading.on_demand,
            cached=model.cached,
        )

    def _link_peers(self) -> None:
        by_key = defaultdict(list)
        for followed in self.by_replica.values():
            for key, tracker in followed.trackers.items():
                by_key[key].append(tracker)
        for trackers in by_key.values():
            for tracker in trackers:
                tracker.peers = [other for other in trackers if other is not tracker]
        histories = self._snapshot.histories
        if len(histories) > len(by_key) + _MAX_UNLOADED_HISTORIES:
            del histories[next(key for key in histories if key not in by_key)]


def _why_no_probe(model: Model, settings: Settings) -> Cause | None:
    """An ensemble's probe runs its steps, so their settings count too."""
    if isinstance(settings.for_model(model.name).probe, Probe):
        return None
    if any(settings.for_model(name).probe == "off" for name in model.names):
        return Cause.PROBE_OFF
    if not settings.allows_retry(model.names):
        return Cause.HAS_EFFECTS
    return None if kinds_for(model) else Cause.UNKNOWN_INTEGERS
