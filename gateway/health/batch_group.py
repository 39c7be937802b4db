"""Decides when probes may go to models whose requests can meet in one batch. No I/O.

An exception in a model fails its whole batch. So a probe that may be refused is isolated: new
callers go to other replicas or wait, those inside Triton finish, and the probe goes in alone.
"""

from collections.abc import Callable, Collection, Container, Iterable

from gateway.health.probes import split_sample
from gateway.health.schedule import CALLERS_STAY, Due, Need, due
from gateway.health.tracker import ModelTracker, ProbeOrder

_NOTICE = 0.3  # for every worker to see the pause, and to report what it has inside Triton
_LONGEST_PAUSE = 1.5  # while there are callers
_FIRST_REST, _LONGEST_REST = 2.0, 60.0  # between two pauses that callers have had to wait out
_HURRY_LASTS = 5.0
_IDLE_SHARE = 4  # routine probes leave a shared step idle for this many times as long as they took

Candidates = list[tuple[ModelTracker, Due]]


class BatchGroup:
    """One model on one replica, or the ensembles there that share steps, with those steps."""

    def __init__(self, members: list[ModelTracker]) -> None:
        self.members = members
        self.paused_since: float | None = None
        self._mixes = any(member.model.mixes_requests for member in members)
        self._delay = max(member.model.batch_delay for member in members)
        # Probes take up to half of what the slowest step runs at once.
        self._at_once = max(min(member.model.capacity for member in members) // 2, 1)
        self._likely_kind = ""
        self._probed_at = 0.0  # when an isolated probe was last sent
        self._pause_again_at = self._routine_again_at = 0.0
        self._rest = _FIRST_REST

    def probe_ended(self, order: ProbeOrder, now: float) -> None:
        probes = order.tracker.health.probes
        self._likely_kind = split_sample(probes.sample)[0] or self._likely_kind
        if len(self.members) > 1:
            self._routine_again_at = now + _IDLE_SHARE * probes.cost

    def start_probes(
        self,
        asked_at: Callable[[ModelTracker], float],
        waiting_callers: Container[str],
        use_shm: bool,
        now: float,
    ) -> list[ProbeOrder]:
        """`waiting_callers` has the keys of the models whose callers a pause is holding back."""
        found = [(m, due(m, asked_at(m), self._likely_kind, now)) for m in self.members]
        candidates = [(member, probe) for member, probe in found if probe]
        if not candidates and self.paused_since is None:
            return []
        candidates.sort(key=lambda each: (each[1].need, each[0].health.probes.ended))
        # A probe that has been out for long is inside an execution, and meets no later request.
        recently = now - _LONGEST_PAUSE - self._delay
        running = [m.running for m in self.members if m.running and m.running.sent_at > recently]

        isolated = [each for each in candidates if self._mixes and each[1].may_be_refused]
        chosen = [each for each in candidates if not (self._mixes and each[1].may_be_refused)]
        self._pause_or_resume(isolated, running, waiting_callers, now)
        if self.paused_since is not None:
            noticed = now - self.paused_since >= _NOTICE
            chosen = [each for each in isolated if self._can_run_alone(*each)][:1]
            chosen = chosen if noticed and not running else []
            self._probed_at = now if chosen else self._probed_at
        elif len(self.members) > 1:
            resting = now < self._routine_again_at
            chosen = [each for each in chosen if not (resting and each[1].need is Need.ROUTINE)]
            chosen = chosen[: max(self._at_once - len(running), 0)]

        orders = []
        for member, probe in chosen:
            shm = use_shm and asked_at(member) > member.health.probes.began
            order = ProbeOrder(
                member,
                probe.sample,
                now,
                probe.may_be_refused,
                probe.random_integers,
                shm,
                probe.need is Need.ROUTINE,
            )
            orders.append(member.start_round(order))
        return orders

    def _pause_or_resume(
        self,
        isolated: Candidates,
        running: list[ProbeOrder],
        waiting_callers: Container[str],
        now: float,
    ) -> None:
        if self.paused_since is None:
            if any(self._is_worth_a_pause(member, probe, now) for member, probe in isolated):
                self.paused_since = now
        elif not any(order.may_be_refused for order in running):
            if not isolated:
                self.paused_since, self._rest = None, _FIRST_REST
            elif now - self.paused_since > _LONGEST_PAUSE and self._has_callers(
                waiting_callers, now
            ):
                # If callers' requests take longer than a pause, the next attempt is put off more.
                in_vain = self._probed_at < self.paused_since
                self._rest = min(2 * self._rest, _LONGEST_REST) if in_vain else _FIRST_REST
                self.paused_since, self._pause_again_at = None, now + self._rest
        for member in self.members:
            member.health.paused = self.paused_since is not None

    def _is_worth_a_pause(self, member: ModelTracker, probe: Due, now: float) -> bool:
        if probe.need is Need.STALLED and member.seen.inside:
            return self._can_run_alone(member, probe)
        if now < self._pause_again_at:
            return False
        if member.health.down:  # the callers that a pause would hold back are other ensembles'
            rested = now - member.health.probes.ended >= _LONGEST_REST
            return rested or not self._has_callers((), now)
        if probe.need < Need.SEARCH or not member.health.ready:
            return True
        if any(peer.health.paused for peer in member.peers):
            return False  # its callers may have come here
        hurried = now - max(each.seen.hurried_at for each in self.members) < _HURRY_LASTS
        return not hurried or any(_takes_callers(peer) for peer in member.peers)

    def _can_run_alone(self, member: ModelTracker, probe: Due) -> bool:
        inside = sum(each.seen.inside for each in self.members)
        # With an instance to spare, none of those requests is queued where the probe could meet it.
        spare = probe.need is Need.STALLED and inside < min(m.model.instances for m in self.members)
        return not inside or spare

    def _has_callers(self, waiting_callers: Container[str], now: float) -> bool:
        return any(
            member.seen.inside
            or member.model.key in waiting_callers
            or now - max(member.seen.served_at, member.seen.failed_at) < CALLERS_STAY
            for member in self.members
        )


def _takes_callers(tracker: ModelTracker) -> bool:
    return tracker.health.ready and tracker.health.warm and not tracker.health.ejected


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
