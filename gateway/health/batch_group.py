"""Chooses the probes for models whose requests can meet in one batch. No I/O.

An exception in a model fails its whole batch. So a probe that may be refused goes *alone*: every
worker's scheduler reserves the models for it. That holds callers up, so it is done sparingly.
"""

from collections.abc import Callable, Collection, Iterable

from gateway.health.probe_order import ProbeOrder
from gateway.health.probes import Outcome, split_sample
from gateway.health.schedule import CALLERS_STAY, Due, Need, due
from gateway.health.tracker import ModelTracker

LONGEST_PAUSE = 1.5  # while there are callers
_FIRST_REST, _LONGEST_REST = 2.0, 60.0  # between two pauses that callers have had to wait out
_HURRY_LASTS = 5.0
_IDLE_SHARE = 4  # routine probes leave a shared step idle for this many times as long as they took

Candidates = list[tuple[ModelTracker, Due]]


class BatchGroup:
    """One model on one replica, or the ensembles there that share steps, with those steps."""

    def __init__(self, members: list[ModelTracker]) -> None:
        self.members = members
        self.due_at = 0.0  # until then nothing can change by itself
        self.delay = max(member.model.batch_delay for member in members)
        self._mixes = any(member.model.mixes_requests for member in members)
        # Probes take up to half of what the slowest step runs at once.
        self._at_once = max(min(member.model.capacity for member in members) // 2, 1)
        self._likely_kind = ""
        self._paused_since: float | None = None  # for a run of probes that go alone
        self._pause_again_at = self._routine_again_at = 0.0
        self._rest = _FIRST_REST

    def probe_ended(self, order: ProbeOrder, outcome: Outcome, now: float) -> None:
        probes = order.tracker.evidence.probes
        self._likely_kind = split_sample(probes.sample)[0] or self._likely_kind
        if len(self.members) > 1:
            self._routine_again_at = now + _IDLE_SHARE * probes.cost
        if not order.alone:
            return
        # If callers' requests take longer than a pause, the next attempt is put off more.
        crowded = outcome is Outcome.CROWDED
        self._rest = min(2 * self._rest, _LONGEST_REST) if crowded else _FIRST_REST
        long = now - (self._paused_since or now) > LONGEST_PAUSE
        if crowded or (long and self._has_callers(now)):
            self._paused_since, self._pause_again_at = None, now + self._rest

    def choose(self, asked_at: Callable[[ModelTracker], float], now: float) -> Candidates:
        """The probes that could go now, the most urgent first."""
        found = [(m, due(m, asked_at(m), self._likely_kind, now)) for m in self.members]
        candidates = [(member, probe) for member, probe in found if probe]
        candidates.sort(key=lambda each: (each[1].need, each[0].evidence.probes.ended))
        # A probe that has been out for long is inside an execution, and meets no later request.
        running = [m.running for m in self.members if m.running]
        running = [each for each in running if now < each.sent_at + self._meets_others_for(each)]
        if any(order.alone for order in running):
            return []
        isolated = [each for each in candidates if self._needs_pause(each[1])]
        if worthwhile := [each for each in isolated if self._is_worth_a_pause(*each, now)]:
            return [] if running else worthwhile[:1]
        self._paused_since = None
        chosen = [each for each in candidates if not self._needs_pause(each[1])]
        if len(self.members) > 1:
            resting = now < self._routine_again_at
            chosen = [each for each in chosen if not (resting and each[1].need is Need.ROUTINE)]
            chosen = chosen[: max(self._at_once - len(running), 0)]
        return chosen

    def start(self, member: ModelTracker, probe: Due, force_shm: bool, now: float) -> ProbeOrder:
        if alone := self._needs_pause(probe):
            self._paused_since = self._paused_since or now
        order = ProbeOrder(
            member,
            probe.sample,
            now,
            probe.may_be_refused,
            probe.random_integers,
            force_shm,
            routine=probe.need is Need.ROUTINE,
            alone=tuple(each.model.key for each in self.members) if alone else (),
            beside_callers=alone and self._has_spare_instance(probe),
        )
        return member.start_round(order)

    def _needs_pause(self, probe: Due) -> bool:
        return self._mixes and probe.may_be_refused

    def _meets_others_for(self, order: ProbeOrder) -> float:
        return LONGEST_PAUSE * (2 if order.alone else 1) + self.delay

    def _is_worth_a_pause(self, member: ModelTracker, probe: Due, now: float) -> bool:
        if probe.need is Need.STALLED and member.seen.inside:
            return self._has_spare_instance(probe)
        if now < self._pause_again_at:
            return False
        if member.health.down:  # the callers that a pause would hold back are other ensembles'
            rested = now - member.evidence.probes.ended >= _LONGEST_REST
            return rested or not self._has_callers(now)
        if probe.need < Need.SEARCH or not member.health.ready:
            return True
        if any(peer.running and peer.running.alone for peer in member.peers()):
            return False  # its callers may have come here
        hurried = now - max(each.seen.hurried_at for each in self.members) < _HURRY_LASTS
        return not hurried or any(map(_takes_callers, member.peers()))

    def _has_spare_instance(self, probe: Due) -> bool:
        """Then none of the callers' requests is queued where the probe could meet it."""
        inside = sum(each.seen.inside for each in self.members)
        instances = min(each.model.instances for each in self.members)
        return probe.need is Need.STALLED and 0 < inside < instances

    def _has_callers(self, now: float) -> bool:
        return any(
            member.seen.inside
            or now - max(member.seen.served_at, member.seen.failed_at) < CALLERS_STAY
            for member in self.members
        )


def _takes_callers(tracker: ModelTracker) -> bool:
    return tracker.health.ready and tracker.evidence.warm and not tracker.evidence.ejected


def batch_groups(trackers: Collection[ModelTracker]) -> Iterable[list[ModelTracker]]:
    """Divides one replica's models, so that each ensemble is with all of its steps."""
    groups = {tracker.model.key: [tracker] for tracker in trackers}
    for tracker in trackers:
        for step in tracker.model.steps:
            ours, theirs = groups[tracker.model.key], groups.get(step)
            if theirs is not None and theirs is not ours:
                small, large = sorted((ours, theirs), key=len)
                large += small
                groups |= {member.model.key: large for member in small}
    return {id(group): group for group in groups.values()}.values()
