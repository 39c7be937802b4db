"""The rules of health, as a machine with no I/O: facts go in, and states and probes come out.

The coordinator runs it. A step looks only at the models that have news, are unwell or are due a
probe, so a quiet fleet costs next to nothing.

    tracker_set.py  follows loads, reloads and restarts, with one tracker for each model
    tracker.py      turns one model's counters and probe results into evidence
    harm.py         finds the generated probes that have broken it
    evidence.py     turns that evidence into findings
    state.py        turns those findings into its state
    schedule.py     says which probe it is due
    batch_group.py  says when that probe can go without hurting a caller
    probe_lines.py  keeps the probes of all models within their budget
    restarts.py     says whether a sick model is reloaded, or Triton restarted
"""

import math
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field

from gateway.config.live import LiveSettings
from gateway.health import schedule
from gateway.health.batch_group import BatchGroup
from gateway.health.evidence import Evidence
from gateway.health.healing import ReloadOrder
from gateway.health.probe_lines import ProbeLines, routine_budget
from gateway.health.probe_order import ProbeOrder
from gateway.health.probes import ProbeResult
from gateway.health.restarts import Restarts
from gateway.health.schedule import Need
from gateway.health.snapshot import HealthSnapshot, ReplicaHealth
from gateway.health.state import Cause, ModelHealth, advance
from gateway.health.tracker import ModelTracker, ReplicaView
from gateway.health.tracker_set import TrackerSet
from gateway.routing.observations import Observations
from gateway.triton.published import Place

_URGENT = Need.STALLED, Need.CHECK
_BULK = *_URGENT, Need.FIRST, Need.ASKED, Need.SEARCH
_NOTHING_SEEN = Observations()


@dataclass(slots=True)
class Circumstances:
    """What the rules need to know of the rest of the gateway."""

    can_probe: bool = True  # some worker is there to send them
    shm: bool = False  # shared memory is in use or required
    problem: str = ""  # why some worker is not ready
    unresolved: dict[str, str] = field(default_factory=dict)  # names with no address, and why
    may_reload: bool = False  # the gateway may load models unasked
    may_be_absent: frozenset[str] = frozenset()
    missing: dict[str, list[str]] = field(default_factory=dict)  # see `why_not_ready`
    rests: Callable[[str], bool] = lambda name: False  # it is to get no routine probe


class HealthEvaluator:
    def __init__(self, settings: LiveSettings, snapshot: HealthSnapshot) -> None:
        """`snapshot` is the last one of the previous evaluator, whose work this one continues."""
        self.snapshot = snapshot
        self.due_at = 0.0  # of the next step, unless something is reported sooner
        self.changed: set[Place] = set()  # in the snapshot. Its owner empties this
        self.observations: dict[Place, Observations] = {}  # of all workers together
        self._settings = settings
        self._lines = ProbeLines()
        self._trackers = TrackerSet(settings, snapshot, self._lines.leave)
        self._restarts = Restarts(settings, self.observations)
        self._around = Circumstances()
        self._asked_at: dict[str, float] = {}  # by /health/deep; "" is every model
        self._readiness: tuple[object, str] = (
            None,
            "",
        )  # what it was worked out from, and the result

    def observe(self, place: Place, seen: Observations | None) -> None:
        if seen == self.observations.get(place):
            return
        if seen:
            self.observations[place] = seen
        else:
            del self.observations[place]
        self._trackers.wake(place)
        self.due_at = 0.0

    def ask(self, name: str, now: float) -> None:
        """For /health/deep. The model's probes run, or all if `name` is ""."""
        self._asked_at = {n: at for n, at in self._asked_at.items() if now - at < 60} | {name: now}
        for group in self._trackers.groups:
            if not name or any(name in member.model.names for member in group.members):
                group.due_at = self.due_at = 0.0

    def step(
        self, replicas: Collection[ReplicaView], around: Circumstances, now: float
    ) -> list[ProbeOrder]:
        """Updates the snapshot, and returns the probes to send."""
        self._around = around
        replicas = [replica for replica in replicas if replica.polled_at]
        healing = self._restarts.follow(replicas)
        regrouped = self._trackers.follow([(r, healing[r.address]) for r in replicas if r.up], now)
        orders = []
        for group in [each for each in self._trackers.groups if each.due_at <= now]:
            self._update(group, now)
            orders += self._start_probes(group, _URGENT, now)
        orders += self._start_from_lines(now)
        self._sum_up(replicas, regrouped, now)
        self._judge_readiness()
        soonest = min([group.due_at for group in self._trackers.groups], default=math.inf)
        self.due_at = min(soonest, self._lines.due_at(now))
        return orders

    def take_reloads(self) -> list[ReloadOrder]:
        reloads, self._restarts.reloads = self._restarts.reloads, []
        return reloads

    def probe_ended(self, order: ProbeOrder, result: ProbeResult, now: float) -> list[ProbeOrder]:
        """Returns the probes that can follow at once."""
        following = order.tracker.probe_ended(order, result, now)
        if not following:
            self._lines.ended(order)
        # What the probe has taught is kept, even if its replica has died of it.
        self.changed.add((order.tracker.replica.address, order.tracker.model.key))
        if not (group := self._trackers.group_of(order.tracker)):
            return []  # the model has been reloaded since, or its replica has gone
        group.probe_ended(order, result.outcome, now)
        group.due_at = self.due_at = 0.0
        if following or order.routine:
            return [following] if following else []
        self._update(group, now)
        return self._start_probes(group, _BULK, now) + self._start_from_lines(now)

    def _update(self, group: BatchGroup, now: float) -> None:
        working = [each for each in group.members if each.model.steps and each.health.ready]
        working = [each for each in working if each.evidence.serves or each.evidence.probes.sample]
        served = {step for ensemble in working for step in ensemble.model.steps}
        for tracker in group.members:
            place = tracker.replica.address, tracker.model.key
            tracker.seen = self.observations.get(place, _NOTHING_SEEN)
        # An ensemble may be waiting only for a slow request that went straight to its step.
        deadline = max(each.seen.last_deadline for each in group.members)
        for tracker in group.members:
            before, shapes = tracker.health.probes, len(tracker.history.shapes)
            tracker.update(tracker.model.key in served, deadline, self._around.may_reload, now)
            probes = tracker.health.probes
            learned = (probes.sample, probes.confirmed) != (before.sample, before.confirmed)
            if learned or len(tracker.history.shapes) != shapes:
                self._trackers.wake_peers(tracker)
            self._restarts.note(tracker)
            self._show(tracker.replica.address, tracker.model.key, tracker.health)

    def _start_probes(
        self, group: BatchGroup, allowed: Container[Need], now: float
    ) -> list[ProbeOrder]:
        """The group's other probes wait in line."""
        around, orders = self._around, []
        for member, probe in group.choose(self._last_asked, now) if around.can_probe else ():
            if probe.need is Need.ROUTINE and around.rests(member.model.name):
                continue
            if probe.need in allowed:
                shm = around.shm and self._last_asked(member) > member.evidence.probes.began
                orders.append(group.start(member, probe, shm, now))
                self._lines.sent(orders[-1])
            else:
                self._lines.join(group, probe.need)
        in_line = group in self._lines
        group.due_at = min(
            schedule.next_look(each, self._last_asked(each), in_line, now) for each in group.members
        )
        return orders

    def _start_from_lines(self, now: float) -> list[ProbeOrder]:
        per_second, orders = routine_budget(self._settings.current.health), []
        for group in self._lines.next_in_bulk(now):
            orders += self._start_probes(group, _BULK, now)
        for group in self._lines.next_routine(per_second, now):
            orders += self._start_probes(group, (*_BULK, Need.ROUTINE), now)
        return orders

    def _last_asked(self, tracker: ModelTracker) -> float:
        if not self._asked_at:
            return 0.0
        return max(self._asked_at.get(name, 0.0) for name in ("", *tracker.model.names))

    def _show(self, address: str, key: str, health: ModelHealth | None) -> None:
        if address not in self.snapshot.replicas:
            self.snapshot.replicas[address] = ReplicaHealth()
        models = self.snapshot.replicas[address].models
        if (before := models.get(key)) == health:
            return
        self.changed.add((address, key))
        if not (before and health and _for_readiness(before) == _for_readiness(health)):
            self._readiness = None, ""
        if health:
            models[key] = health
        else:
            del models[key]

    def _sum_up(self, replicas: list[ReplicaView], regrouped: set[str], now: float) -> None:
        shown, unresolved = self.snapshot.replicas, self._around.unresolved
        for address in shown.keys() - {each.address for each in replicas} - unresolved.keys():
            self._show_only(address, {})
            del shown[address]
        for name, why in unresolved.items():
            shown[name] = shown.get(name) or ReplicaHealth(since=now)
            shown[name].problem = why
        for replica in replicas:
            found = shown[replica.address] = shown.get(replica.address) or ReplicaHealth()
            went_down = found.up and not replica.up
            if found.up != replica.up or not found.since:
                found.up, found.since = replica.up, now
            found.problem = replica.problem
            if went_down:
                self._show_only(replica.address, _while_down(replica, now))
            if not replica.up:
                found.needs_restart = self._restarts.of_frozen(replica, now)
                continue
            trackers = self._trackers.by_replica[replica.address].trackers
            if replica.address not in regrouped and not self._restarts.concerns(replica.address):
                found.needs_restart = ""
                continue
            models = {key: each.health for key, each in trackers.items()}
            found.needs_restart = self._restarts.of_models(
                replica.address, trackers, models, self._around.may_reload, self._loadable(), now
            )
            self._show_only(replica.address, models)

    def _loadable(self) -> Container[str]:
        return self._around.may_be_absent if self._settings.current.loading.on_demand else ()

    def _show_only(self, address: str, models: dict[str, ModelHealth]) -> None:
        for key in [*models, *self.snapshot.replicas[address].models.keys() - models.keys()]:
            self._show(address, key, models.get(key))

    def _judge_readiness(self) -> None:
        snapshot, settings, around = self.snapshot, self._settings.current, self._around
        any_up = any(replica.up for replica in snapshot.replicas.values())
        facts = settings, any_up, around.may_be_absent, around.missing
        if facts != self._readiness[0]:
            required, on_demand = settings.health.required_models, settings.loading.on_demand
            why = snapshot.why_not_ready(
                required, settings.aliases, around.may_be_absent, on_demand, around.missing
            )
            if settings.scale_to_zero and not snapshot.has_broken_model():
                why = ""  # only a gateway that gets requests can ask for a Triton
            self._readiness = facts, why
        snapshot.not_ready = self._readiness[1] or around.problem


def _for_readiness(health: ModelHealth) -> object:
    evidence, error = health.evidence, health.down and health.probes.error
    return health.cause, evidence.late, evidence.step, bool(health.probes.sample), error


def _while_down(replica: ReplicaView, now: float) -> dict[str, ModelHealth]:
    evidence = Evidence(0, returning=True)
    return {
        each.key: advance(ModelHealth(each.name, each.version, evidence), [Cause.REPLICA_DOWN], now)
        for each in replica.catalog.by_key.values()
    }
