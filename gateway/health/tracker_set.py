"""Keeps a tracker for each version of each model on each replica that is up. No I/O."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from gateway.config.live import LiveSettings
from gateway.config.settings import Probe, Settings
from gateway.health.batch_group import BatchGroup, batch_groups
from gateway.health.evidence import Evidence, HealthRules
from gateway.health.healing import Healing
from gateway.health.probes import ProbeHistory
from gateway.health.samples import kinds_for
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import Cause, ModelHealth
from gateway.health.tracker import ModelTracker, ReplicaView
from gateway.tensors.model import Model
from gateway.triton.catalog import Counters
from gateway.triton.published import Place

_MAX_UNLOADED_HISTORIES = 1024


@dataclass(slots=True)
class ReplicaTrackers:
    trackers: dict[str, ModelTracker] = field(default_factory=dict)  # by model key
    groups: dict[ModelTracker, BatchGroup] = field(default_factory=dict)
    unloaded: dict[str, ModelTracker] = field(default_factory=dict)  # those that had a fault
    # What they were last fitted to.
    replica: tuple[ReplicaView, int] | None = None
    models: object = None
    counters: dict[str, Counters] = field(default_factory=dict)


class TrackerSet:
    def __init__(
        self,
        settings: LiveSettings,
        snapshot: HealthSnapshot,
        on_gone: Callable[[BatchGroup], None],
    ) -> None:
        self.by_replica: dict[str, ReplicaTrackers] = {}
        self.groups: list[BatchGroup] = []
        self._settings = settings
        self._snapshot = snapshot
        self._on_gone = on_gone
        self._evaluated_with: Settings | None = None  # only to notice a change

    def follow(self, replicas: Iterable[tuple[ReplicaView, Healing]], now: float) -> set[str]:
        """Wakes the groups that have new counters. Returns the replicas that have other changes."""
        before, self.by_replica, regrouped = self.by_replica, {}, set()
        for replica, healing in replicas:
            known = before.get(address := replica.address) or ReplicaTrackers()
            if not self._still_fits(known, replica, now):
                known = self._follow(known, replica, healing, now)
                known.replica, known.models = (replica, replica.epoch), replica.catalog.by_key
                regrouped.add(address)
            self.by_replica[address], known.counters = known, replica.catalog.counters
        self._evaluated_with = self._settings.current
        if regrouped or before.keys() != self.by_replica.keys():
            self._link()
        return regrouped

    def group_of(self, tracker: ModelTracker) -> BatchGroup | None:
        followed = self.by_replica.get(tracker.replica.address)
        return followed.groups.get(tracker) if followed else None

    def wake(self, place: Place) -> None:
        if (followed := self.by_replica.get(place[0])) and place[1] in followed.trackers:
            followed.groups[followed.trackers[place[1]]].due_at = 0.0

    def wake_peers(self, tracker: ModelTracker) -> None:
        """Those that have found no sample may now have one to try."""
        for peer in tracker.peers():
            if peer.evidence.probes.ended and not peer.known_sample:
                self.wake((peer.replica.address, peer.model.key))

    def _still_fits(self, known: ReplicaTrackers, replica: ReplicaView, now: float) -> bool:
        catalog, same = replica.catalog, known.replica == (replica, replica.epoch)
        same = same and known.models is catalog.by_key
        same = same and self._evaluated_with is self._settings.current
        if known.counters is catalog.counters:
            return same
        before = known.counters.get
        for key in [key for key, each in catalog.counters.items() if each is not before(key)]:
            if tracker := known.trackers.get(key):
                group, same = known.groups[tracker], same and not tracker.reloaded(tracker.model)
                is_calm = same and group.due_at > now and len(group.members) == 1
                if not (is_calm and tracker.count_quietly(now)):
                    group.due_at = 0.0
        return same

    def _follow(
        self, known: ReplicaTrackers, replica: ReplicaView, healing: Healing, now: float
    ) -> ReplicaTrackers:
        last = self._snapshot.replicas.get(replica.address, ReplicaHealth())
        newest = last.newest()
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
                tracker.evidence.probes.latency = reload.sick.probes.latency
                tracker.evidence.sticky_before_reload = reload.sick.evidence.sticky_fault
                tracker.history.tripped |= reload.sick.evidence.maybe_tripped
            else:
                unloaded = known.unloaded.pop(key, None)
                on_demand = self._settings.current.loading.on_demand  # it comes and goes unchanged
                if unloaded and unloaded.same_triton(replica) and not on_demand:
                    unloaded.history.forget_faults()  # someone has loaded it again, perhaps mended
                restarted, before = tracker is not None or not last.up, last.models.get(key)
                tracker = self._new_tracker(replica, model, now, None if restarted else before)
                tracker.evidence.returning |= restarted and before is not None
            trackers[key] = tracker or self._new_tracker(replica, model, now)
            if key not in last.models or tracker is None:
                # A reload or a new version is no reason to turn unready.
                trackers[key].evidence.answers |= model.name in newest and newest[model.name].ready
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
                group = BatchGroup(members)
            shared = sum(bool(member.model.steps) for member in members) > 1
            for member in members:
                followed.groups[member] = group
                member.evidence.step = member.model.key in steps
                if (rules := self._rules(member.replica, member.model, shared)) != member.rules:
                    member.rules, group.due_at = rules, 0.0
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
            evidence = Evidence(now, late=not self._snapshot.not_ready, steps=list(model.steps))
            evidence.answers = self._settings.current.loading.on_demand
            if replica.catalog.counters[model.key].executions:
                evidence.warm, evidence.progress_at = True, now  # other clients may be using it now
            health = ModelHealth(model.name, model.version, evidence)
        elif health.ready:  # it is the last coordinator's, whose board does not show progress
            health = health._replace(evidence=replace(health.evidence, progress_at=now))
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

    def _link(self) -> None:
        by_key: dict[str, list[ModelTracker]] = {}
        groups: dict[BatchGroup, None] = {}
        for followed in self.by_replica.values():
            for key, tracker in followed.trackers.items():
                tracker.everywhere = by_key.setdefault(key, [])
                tracker.everywhere.append(tracker)
                groups[followed.groups[tracker]] = None
        for group in self.groups:
            if group not in groups:
                self._on_gone(group)
                for member in group.members:
                    if not self.group_of(member):
                        member.everywhere, member.running = [], None  # both are cycles
        self.groups = list(groups)
        histories = self._snapshot.histories
        while len(histories) > len(by_key) + _MAX_UNLOADED_HISTORIES:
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
