"""The health of one model on one replica. No I/O; the time is passed in.

The state follows from a few facts, in this order:

    failed      one of its processes died, or a probe that should pass failed three times in a row
    hung        work is waiting, and no client's request has completed within the threshold
    healthy     it passes its probe, or it served callers before it could be probed
    unverified  it answers, but there is no probe input that it is known to accept

A busy model is not hung, because any completion counts as progress. A slow model does not stay
hung for long, because the threshold grows with the execution times that Triton reports.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the master reads snapshots, and should not have to import gRPC
    from gateway.routing.observations import Observations

HUNG_AFTER = 10.0
HUNG_AFTER_AT_MOST = 300.0
_SLOW_HALF_LIFE = 300.0
_MAX_CONSECUTIVE_FAILURES = 3
_QUIET = 0.7  # no progress for this long means idle; it exceeds the gap between counter polls
_REJECTION_LASTS = 5.0
_MIN_DEEP_PROBE_GAP = 0.5
_MOST_PROBES_IN_A_ROUND = 8
# After a process dies, probes must pass for this long. The dead instance takes a second to fail a
# request, and meanwhile the live instances answer every probe.
_MIN_PASSING_TIME = 2.0


class State(enum.StrEnum):
    HEALTHY = "healthy"
    UNVERIFIED = "unverified"
    HUNG = "hung"
    FAILED = "failed"
    ABSENT = "absent"  # also a model whose first probe has yet to end


class ProbeStatus(enum.StrEnum):
    UNTRIED = "untried"
    ACCEPTED = "accepted"
    REFUSED = "refused"
    INDIRECT = "indirect"  # a step, probed through its ensemble
    OFF = "off"


@dataclass(frozen=True, slots=True)
class HealthRules:
    interval: float = 2.0
    hung_after: float | None = None
    restart_after: float = 15.0
    instances: int = 1
    may_wait_idle: float = 0.0  # how long a request may wait for a sequence slot or a batch to fill
    supplied: bool = False  # the settings give this model a probe
    ensemble: bool = False
    step: bool = False  # the model is a step of some ensemble

    @property
    def probes_in_a_round(self) -> int:
        """One probe for each instance, since instances take requests in turn."""
        return min(self.instances, _MOST_PROBES_IN_A_ROUND)

    @property
    def probes_to_clear(self) -> int:
        return 3 * max(self.instances, 2)


@dataclass(slots=True)
class ModelHealth:
    probe_status: str
    created: float
    late: bool = False  # loaded while the gateway was ready
    state: str = State.ABSENT
    reason: str = "waiting for its first probe"
    down_since: float | None = None

    # What the model's traffic shows, including that of Triton's other clients.
    progress_at: float = 0.0
    answers: bool = False  # Triton has completed at least one execution
    serves: bool = False  # one of this gateway's requests has succeeded
    suspect_at: float = 0.0  # when a request last failed, which makes a probe due
    stuck: bool = False  # requests fail while nothing runs, and no probe has said why
    unproven: bool = False  # it hung, and has answered nothing since
    rejected_since: float | None = None
    slowest: float = 0.0  # the longest recent execution, in seconds
    slowest_at: float = 0.0
    process_gone: bool = False
    process_gone_at: float = 0.0
    last_deadline: float = 0.0  # the latest deadline of its requests inside Triton

    # What its probes show.
    failures: int = 0  # consecutive
    consecutive_passes: int = 0
    passing_since: float = 0.0  # when the current run of passes began
    last_probe_ok: bool = True  # stays true if the model only refuses generated input
    probe_began: float = 0.0
    probe_ended: float = 0.0
    probe_cost: float = 0.0  # the smoothed duration of a probe; it sets the gap between probes
    latency: float | None = None  # of the last probe
    quickest: float = 0.0
    transport: str | None = None
    last_error: str | None = None
    isolated_since: float | None = None  # set while requests are paused for an isolated probe

    @property
    def ready(self) -> bool:
        return self.state in (State.HEALTHY, State.UNVERIFIED)

    @property
    def down(self) -> bool:
        return self.state in (State.HUNG, State.FAILED)

    def saw_progress(self, now: float, execution: float = 0.0) -> None:
        self.progress_at, self.answers, self.rejected_since = now, True, None
        self.stuck = self.unproven = False
        if execution > self._recent_slowest(now):
            self.slowest, self.slowest_at = execution, now

    def saw_failures(self, now: float, unexplained: bool = False) -> None:
        """Triton counted failed requests, from any client. `unexplained` means that nothing ran."""
        self.suspect_at = now
        self.stuck |= unexplained
        if self.probe_status == ProbeStatus.ACCEPTED:  # otherwise they may be refused probes
            self.consecutive_passes = 0

    def probe_passed(self) -> None:
        self.probe_status = (
            self.probe_status if self.probe_status == ProbeStatus.INDIRECT else ProbeStatus.ACCEPTED
        )
        self.failures, self.last_probe_ok = 0, True
        self.consecutive_passes += 1

    def probe_unanswered(self, error: str) -> None:
        self.last_error, self.consecutive_passes = error, 0
        self.last_probe_ok = self.probe_status != ProbeStatus.ACCEPTED

    def probe_refused(self, error: str, rules: HealthRules) -> None:
        self.last_error = error
        if rules.supplied or self.probe_status == ProbeStatus.ACCEPTED:
            self.failures, self.last_probe_ok = self.failures + 1, False
            return
        if self.probe_status == ProbeStatus.UNTRIED:
            self.probe_status = ProbeStatus.REFUSED
        # A refusal proves that the process is alive. An ensemble's proves nothing of later steps.
        self.consecutive_passes += not rules.ensemble

    def probe_took(self, seconds: float) -> None:
        """Records the duration of a probe that was answered, with outputs or with a refusal."""
        # The cost rises gradually, because one slow probe may only have been queued, or hung.
        ceiling = seconds / 5 if self.latency is None else max(5 * self.probe_cost, 0.2)
        self.probe_cost = min(seconds, ceiling)
        self.latency, self.quickest = seconds, min(seconds, self.quickest or seconds)
        self.stuck = self.unproven = False

    def update(self, observations: Observations, rules: HealthRules, now: float) -> None:
        self._absorb(observations, rules, now)
        waits = [at for at in (observations.waiting_since, self.rejected_since) if at is not None]
        stalled = now - max(min(waits, default=now), self.progress_at)
        threshold = self.hung_after(rules, now)
        # A hung model stays hung until it answers. The waiting work may vanish because it was
        # cancelled or its worker died, and that is not a recovery.
        hung = stalled > threshold or self.unproven
        self.unproven = hung and self.probe_status != ProbeStatus.OFF
        if self.process_gone:
            self.state, self.reason = State.FAILED, "one of its processes has died"
        elif hung:
            if self.state != State.HUNG:
                self.reason = f"work is waiting, and none has completed for {threshold:.3g} s"
            self.state = State.HUNG
        elif self.failures >= _MAX_CONSECUTIVE_FAILURES:
            self.state, self.reason = State.FAILED, f"its probe fails: {self.last_error}"
        else:
            self.state, self.reason = self._while_working(rules)
        if hung or self.process_gone:
            self.down_since = self.down_since or now
        else:
            self.down_since = None

    def _absorb(self, observations: Observations, rules: HealthRules, now: float) -> None:
        self.last_deadline = observations.last_deadline
        if observations.succeeded_at > self.created:
            self.serves = True
            if observations.succeeded_at > self.progress_at:
                self.saw_progress(observations.succeeded_at)
        if observations.errored_at > observations.succeeded_at:
            self.suspect_at = max(self.suspect_at, observations.errored_at)
        # A deadlocked model's queue keeps rejecting requests. Count those as waiting work.
        if observations.rejected_at > max(self.progress_at, self.created, now - _REJECTION_LASTS):
            self.rejected_since = self.rejected_since or observations.rejected_at
        elif observations.waiting_since is None:
            self.rejected_since = None
        if observations.process_gone_at > max(self.process_gone_at, self.created):
            self.process_gone, self.process_gone_at = True, observations.process_gone_at
            self.consecutive_passes = 0
        if not self.consecutive_passes:
            self.passing_since = now
        elif self.consecutive_passes >= rules.probes_to_clear:
            self.process_gone &= self.probe_began - self.passing_since < _MIN_PASSING_TIME

    def _while_working(self, rules: HealthRules) -> tuple[State, str]:
        if self.probe_status == ProbeStatus.ACCEPTED:
            return State.HEALTHY, "it passes its probe"
        if self.probe_status == ProbeStatus.REFUSED:
            return State.UNVERIFIED, "it refuses the generated probe, and has none of its own"
        if self.probe_status == ProbeStatus.OFF:
            return State.UNVERIFIED, "its probe is off"
        if self.serves and not rules.supplied:
            return State.HEALTHY, "it completes inferences"
        if self.probe_status == ProbeStatus.INDIRECT:
            return State.UNVERIFIED, "it is probed only through its ensemble"
        if self.answers and not rules.supplied:
            return State.UNVERIFIED, "it will be probed when it is idle"
        return State.ABSENT, "waiting for its first probe"

    def hung_after(self, rules: HealthRules, now: float) -> float:
        slow = max(self._recent_slowest(now), self.quickest)
        learned = min(max(HUNG_AFTER, 3 * slow), HUNG_AFTER_AT_MOST)
        return rules.hung_after or learned + rules.may_wait_idle

    def _recent_slowest(self, now: float) -> float:
        return float(self.slowest * 0.5 ** ((now - self.slowest_at) / _SLOW_HALF_LIFE))

    def can_probe_now(self, rules: HealthRules) -> bool:
        """Whether a probe is harmless even while callers are being served."""
        return self.probe_status == ProbeStatus.ACCEPTED or rules.supplied

    def wants_probe(
        self, rules: HealthRules, now: float, busy: bool, asked_at: float = 0.0
    ) -> bool:
        """Whether a probe is due.

        `busy` says that callers' requests are inside Triton. `asked_at` is when /health/deep last
        asked for a probe.
        """
        # 0 means "never". The monotonic clock starts at boot, so the time 0 may be recent.
        rest = now - self.probe_ended if self.probe_ended else math.inf
        if asked_at > self.probe_began and self.can_probe_now(rules):
            return rest >= max(_MIN_DEEP_PROBE_GAP, 4 * self.probe_cost)
        retrying = 0 < self.failures < _MAX_CONSECUTIVE_FAILURES
        interval = rules.interval / 4 if retrying else rules.interval
        if self.probe_status == ProbeStatus.OFF or rest < max(interval, 10 * self.probe_cost):
            return False
        if self.down or rules.supplied:
            return True
        quiet = now - self.progress_at >= _QUIET
        if self.probe_status == ProbeStatus.ACCEPTED:
            return quiet or retrying or self.suspect_at > self.probe_ended
        # A refused probe is repeated only if requests fail while nothing runs, to find a deadlock.
        due = self.probe_status == ProbeStatus.UNTRIED or (
            self.probe_status == ProbeStatus.REFUSED and self.stuck
        )
        return due and quiet and not busy

    def needs_restart(self, rules: HealthRules, now: float) -> bool:
        """A restart kills every request inside Triton, so it waits until their deadlines pass."""
        if self.down_since is None:
            return False
        return now >= max(self.down_since + rules.restart_after, self.last_deadline)
