"""What is known of one version of a model on one replica, and the findings that follow. No I/O.

A probe should pass if the settings supply it, if it has passed here, if it passes on another
replica, or if it passed before a restart that was meant to cure it.

A busy model is not hung, because any completion counts as progress. Neither is a slow one: it is
probed before it is judged, and the threshold grows with its executions and with its silences.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.health.probes import ProbeRecord, ProbeStatus
from gateway.health.state import Cause

if TYPE_CHECKING:  # the master has a copy of the board, and should not have to import gRPC
    from gateway.routing.observations import Observations

HUNG_AFTER = 10.0
HUNG_AFTER_AT_MOST = 300.0
MAX_FAILURES = 3
_SLOW_HALF_LIFE = 300.0
_SILENCE_REMEMBERED_FOR = 3600.0  # before that half-life begins
_REJECTION_LASTS = 5.0
_RECENTLY = 3.0
_SEARCH_TAKES = 1.0  # a model stays absent for this long while more samples are tried
_MOST_PROBES_IN_A_ROUND = 8
# After a process dies, probes must pass for this long. The dead instance takes a second to fail a
# request, and meanwhile the live instances answer every probe.
_MIN_PASSING_TIME = 2.0


@dataclass(frozen=True, slots=True)
class HealthRules:
    interval: float = 2.0
    hung_after: float | None = None
    restart_after: float = 15.0
    instances: int = 1
    may_wait_idle: float = 0.0  # how long a request may wait for a sequence slot or a batch to fill
    supplied: bool = False  # the settings give this model a probe
    # They give one, but this is not the newest version. It gets that input, and may refuse it.
    supplied_input: bool = False
    shares_steps: bool = False  # it is one of several ensembles with a step in common
    off: Cause | None = None  # why it gets no probe
    on_demand: bool = False  # callers may be waiting for it when it comes
    cached: bool = False  # a response may come from Triton's cache, and not from the model

    @property
    def probes_in_a_round(self) -> int:
        """One probe for each instance, since instances take requests in turn."""
        return min(self.instances, _MOST_PROBES_IN_A_ROUND)

    @property
    def probes_to_clear(self) -> int:
        return 3 * max(self.instances, 2)


@dataclass
class Evidence:
    """Only the model's tracker writes it."""

    created: float
    probes: ProbeRecord = field(default_factory=ProbeRecord)

    # What follows for readiness, routing and restarts.
    late: bool = False  # loaded while the gateway was ready
    step: bool = False  # of some ensemble
    steps: list[str] = field(default_factory=list)  # the keys of its own, if it is an ensemble
    warm: bool = False  # it has been probed or used, or will not be probed
    returning: bool = False  # its replica was down just before
    broken_since: float | None = None  # in a way that a restart of Triton may cure
    last_deadline: float = 0.0  # the latest deadline of its requests inside Triton

    # What the model's traffic shows, including that of Triton's other clients.
    progress_at: float = field(default=0.0, compare=False)  # no news for the board
    answers: bool = False  # Triton has completed at least one execution
    serves: bool = False  # a caller of this gateway has been served
    suspect_at: float = 0.0  # when a request last failed, which makes a probe due
    stuck: bool = False  # requests fail while nothing runs, and no probe has said why
    stalled: bool = False  # it is half way to being hung
    hung_for: float = 0.0  # the threshold that it passed, until it answers again
    was_hung: bool = False  # and has not answered since, though nothing may be waiting
    rejected_since: float | None = None
    slowest: float = 0.0  # the longest recent execution, if it raises the threshold
    slowest_at: float = 0.0
    silence: float = 0.0  # the longest that work has waited, since Triton last counted any
    callers_waited: bool = False  # in that silence, and not only a probe
    drained_at: float = 0.0  # requests ahead of ours have failed, which is progress of a kind
    sticky_fault: bool = False
    sticky_before_reload: bool = False
    maybe_tripped: bool = False  # since a generated probe, callers get nothing but its error
    process_gone: bool = False
    process_gone_at: float = 0.0
    passing_since: float = 0.0  # when the current run of passes began

    # Callers' requests, for /health/deep.
    served: int = 0
    failed: int = 0
    error: str = ""
    error_at: float = 0.0
    ejected: bool = False

    def copy(self) -> Evidence:
        probes = ProbeRecord(**{**vars(self.probes), "refused": self.probes.refused.copy()})
        return Evidence(**{**vars(self), "probes": probes})

    def saw_progress(self, now: float, execution: float = 0.0) -> None:
        self.progress_at, self.answers, self.rejected_since = now, True, None
        self.saw_an_answer()
        if execution > HUNG_AFTER / 3 and execution > self._recent_slowest(now):
            self.slowest, self.slowest_at = execution, now

    def was_silent(self, seconds: float, at: float, now: float) -> None:
        """It was only slow, or may have been. Such calls can be rare, so this is kept for long."""
        if seconds > self._recent_slowest(now) and now < at + _SILENCE_REMEMBERED_FOR:
            self.slowest, self.slowest_at = seconds, at + _SILENCE_REMEMBERED_FOR

    def saw_an_answer(self) -> None:
        self.stuck, self.hung_for, self.was_hung = False, 0.0, False

    def saw_failures(self, now: float, unexplained: bool) -> None:
        """Triton counted failed requests, from any client. `unexplained` means that nothing ran."""
        self.suspect_at = now
        self.stuck |= unexplained
        if self.probes.sample:  # otherwise they may be refused probes
            self.probes.passes = 0

    def update(
        self, seen: Observations, rules: HealthRules, now: float, statistics_age: float = 0.0
    ) -> set[Cause]:
        """Returns the findings. While statistics are late, other clients' progress is unseen."""
        self._absorb(seen, rules, now)
        threshold, waited = self.hung_after(rules, now), self._waited(seen, now)
        self.stalled = waited > threshold / 2
        if (silence := waited - rules.may_wait_idle - statistics_age) > HUNG_AFTER / 3:
            self.silence = max(self.silence, silence)
            self.callers_waited |= bool(seen.inside)
        # A hung model stays hung until it answers. The waiting work may vanish because it was
        # cancelled or its worker died, and that is not a recovery. Without a probe, callers are
        # let in again, since only they can show one.
        if waited > threshold + statistics_age:
            self.hung_for, self.was_hung = self.hung_for or threshold, True
        elif self.probes.status in (ProbeStatus.OFF, ProbeStatus.WITHHELD):
            self.hung_for = 0.0
        findings = self._findings(rules, now)
        # A model that has not passed since Triton started is not restarted for an error. So a
        # restart that cures nothing is not repeated: the model's database may be down.
        raises = Cause.PROBE_FAILS in findings and self.probes.confirmed
        broken = raises or self.was_hung or self.process_gone
        broken = broken or self.sticky_fault or self.maybe_tripped
        self.broken_since = (self.broken_since or now) if broken else None
        return findings

    def _waited(self, seen: Observations, now: float) -> float:
        """For how long work has waited with no sign that the model is alive."""
        waits = [at for at in (seen.waiting_since, self.rejected_since) if at is not None]
        # Work that is older than the model went to one that has since been unloaded.
        waited = now - max(min(waits, default=now), self.progress_at, self.created)
        # A refusal may come from a check in front of an engine that hangs, so it counts only for
        # as long as any inference may take.
        failed_at = max(self.probes.refused_at, self.drained_at)
        return waited if waited > HUNG_AFTER_AT_MOST else min(waited, now - failed_at)

    def _absorb(self, seen: Observations, rules: HealthRules, now: float) -> None:
        probes = self.probes
        self.last_deadline, self.ejected = seen.last_deadline, now < seen.ejected_until
        self.served, self.failed = seen.served, seen.failed
        if seen.failed_at > self.error_at:
            self.error, self.error_at = seen.error, seen.failed_at
        self.serves |= seen.served_at > self.created
        if not rules.cached:
            if seen.responded_at > max(self.created, self.progress_at):
                self.saw_progress(seen.responded_at)
            # Where callers are served, a failed probe has shared a batch with bad input, or is no
            # good here. But if they also fail, one of several instances may be broken.
            in_part = rules.instances > 1 and seen.failed_at > now - _RECENTLY and probes.confirmed
            served = seen.served_at > probes.error_at
            if probes.failures and served and not (rules.supplied or in_part):
                probes.failures, probes.last_ok = 0, True
                probes.unlike_its_peers |= not probes.sample
        if seen.failed_at > seen.served_at or rules.cached:
            self.suspect_at = max(self.suspect_at, seen.failed_at)
        # A deadlocked model's queue keeps rejecting requests. Count those as waiting work.
        if seen.rejected_at > max(self.progress_at, self.created, now - _REJECTION_LASTS):
            self.rejected_since = self.rejected_since or seen.rejected_at
        elif seen.waiting_since is None:
            self.rejected_since = None
        if seen.process_gone_at > max(self.process_gone_at, self.created):
            self.process_gone, self.process_gone_at, probes.passes = True, seen.process_gone_at, 0
        if self.process_gone and not probes.passes:
            self.passing_since = now
        elif probes.passes >= rules.probes_to_clear:
            self.process_gone &= probes.began - self.passing_since < _MIN_PASSING_TIME

    def _findings(self, rules: HealthRules, now: float) -> set[Cause]:
        probes = self.probes
        fails, trusted = probes.failures >= MAX_FAILURES, probes.confirmed or rules.supplied
        searches = bool(probes.refused) and probes.status == ProbeStatus.UNTRIED
        undecided = probes.failures or (searches and now - probes.first_refused_at < _SEARCH_TAKES)
        holds = {
            Cause.PROCESS_GONE: self.process_gone,
            Cause.STICKY_FAULT: self.sticky_fault,
            Cause.STALLED: self.hung_for,
            Cause.FAILS_UNLIKE_PEERS: fails and not trusted,
            Cause.PROBE_FAILS: fails and trusted and probes.raises,
            Cause.WRONG_OUTPUT: fails and trusted and not probes.raises,
            Cause.PROBE_PASSES: probes.sample,
            Cause.FIRST_PROBE: rules.supplied,
            Cause.UNDECIDED: undecided,
            rules.off or Cause.PROBE_OFF: rules.off,
            Cause.PROBE_WITHHELD: probes.status == ProbeStatus.WITHHELD,
            Cause.REFUSES: searches or probes.status == ProbeStatus.REFUSED,
            Cause.SERVES: self.serves,
            Cause.STEP: probes.status == ProbeStatus.INDIRECT,
            Cause.NOT_PROBED_YET: self.answers,
        }
        return {cause for cause, found in holds.items() if found}

    @property
    def changes_with_time(self) -> bool:
        """Whether a finding may change though nothing happens."""
        unwell = self.broken_since or self.stuck or self.silence or self.rejected_since
        return bool(unwell or self.ejected or self.probes.failures)

    def hung_after(self, rules: HealthRules, now: float) -> float:
        slow = max(self._recent_slowest(now), self.probes.quickest)
        learned = min(max(HUNG_AFTER, 3 * slow), HUNG_AFTER_AT_MOST)
        return rules.hung_after or learned + rules.may_wait_idle

    def _recent_slowest(self, now: float) -> float:
        return float(self.slowest * 0.5 ** (max(now - self.slowest_at, 0) / _SLOW_HALF_LIFE))

    def needs_restart(self, rules: HealthRules, now: float) -> bool:
        """Or a reload. The model may only be slow, so this waits for `last_deadline`."""
        if self.broken_since is None:
            return False
        return now >= max(self.broken_since + rules.restart_after, self.last_deadline)
