"""Which probe a model is due, and why. No I/O; the time is passed in."""

import enum
import math
from typing import NamedTuple

from gateway.health import samples
from gateway.health.evidence import MAX_FAILURES
from gateway.health.probes import ProbeStatus
from gateway.health.state import State
from gateway.health.tracker import ModelTracker

_QUIET = 0.7  # no progress for this long means idle; it exceeds the gap between counter polls
_MIN_DEEP_PROBE_GAP = 0.5
_STILL_SEARCHING = 1.0
_LONGEST_RETRY_GAP = 60.0
CALLERS_STAY = 3.0  # a model has callers for this long after one of their requests


class Need(enum.IntEnum):
    """The most urgent first."""

    STALLED = enum.auto()  # to learn whether it is hung or only slow
    FIRST = enum.auto()
    CHECK = enum.auto()  # a probe or a request has failed
    ASKED = enum.auto()  # by /health/deep
    SEARCH = enum.auto()  # for a sample that passes
    ROUTINE = enum.auto()


class Due(NamedTuple):
    need: Need
    sample: str
    may_be_refused: bool
    random_integers: bool = False


def due(tracker: ModelTracker, asked_at: float, likely_kind: str, now: float) -> Due | None:
    """`asked_at` is when /health/deep last asked for a probe."""
    health, probes = tracker.health, tracker.evidence.probes
    if tracker.running or tracker.rules.off:
        return None
    # 0 means "never". The monotonic clock starts at boot, so the time 0 may be recent.
    rest = now - probes.ended if probes.ended else math.inf
    if sample := tracker.known_sample:
        need = _need_for_known(tracker, asked_at, rest, now)
        random = probes.confirmed and not tracker.history.random_integers_harm
        random = random and not tracker.model.may_use_gpu
        random = random and samples.needs_random_integers(tracker.model, sample)
        # After an error, the probe runs alone, to learn whether a caller's input was the cause.
        # Once that is settled, the sample is known to be harmless to others.
        in_doubt = probes.failures and probes.raises and not (probes.confirmed and health.down)
        untested = probes.latency is None or not (probes.confirmed or probes.failures)
        refusable = bool(in_doubt or untested or (random and probes.refuses_random_integers))
        return Due(need, sample, refusable, random) if need else None

    if untried := tracker.untried_sample(likely_kind):
        need = _need_for_untried(tracker, rest, now)
        return Due(need, untried, True) if need else None
    if _is_stalled(tracker, rest, now):
        need = Need.STALLED
    elif rest < _gap(tracker):
        return None
    elif peers_sample := tracker.peers_sample:
        return Due(Need.CHECK, peers_sample, True)
    elif health.down or tracker.evidence.stuck:
        need = Need.CHECK
    elif _may_have_recovered(tracker, rest):
        need = _need_for_untried(tracker, rest, now)
        return Due(need, tracker.history.passed[0], True) if need else None
    else:
        return None
    # Even a refusal shows that the model is alive.
    sample = probes.reaches_model or (probes.refused[-1] if probes.refused else "")
    if tracker.history.tripped and sample not in tracker.history.passed:
        # Another sample cannot harm a model that is broken already, and shows if it recovers.
        sample = sample if tracker.evidence.sticky_fault and sample != probes.tripped_by else ""
    return Due(need, sample, True) if sample else None


def next_look(tracker: ModelTracker, asked_at: float, in_line: bool, now: float) -> float:
    """When its state or its need for a probe may change, unless something happens first."""
    evidence, probes = tracker.evidence, tracker.evidence.probes
    searches = bool(probes.refused) and tracker.health.state == State.ABSENT
    if tracker.seen.waiting_since or evidence.changes_with_time or searches:
        return now
    if in_line or tracker.running or tracker.rules.off:
        return math.inf
    if tracker.known_sample:
        is_due = asked_at > probes.began or not probes.ended
        return now if is_due else probes.ended + _gap(tracker)
    if probes.status == ProbeStatus.UNTRIED:
        return now
    may_pass = probes.status != ProbeStatus.INDIRECT and tracker.history.passed
    return max(probes.ended + _gap(tracker), now + _QUIET) if may_pass else math.inf


def _need_for_known(tracker: ModelTracker, asked_at: float, rest: float, now: float) -> Need | None:
    health, probes = tracker.health, tracker.evidence.probes
    if not probes.ended:
        return Need.FIRST
    if _is_stalled(tracker, rest, now):
        return Need.STALLED
    if asked_at > probes.began:
        return Need.ASKED if rest >= max(_MIN_DEEP_PROBE_GAP, 4 * probes.cost) else None
    if rest < _gap(tracker):
        return None
    if (
        health.down
        or probes.failures
        or not probes.sample
        or tracker.evidence.suspect_at > probes.ended
    ):
        return Need.CHECK
    # While a model completes work, it needs no probe, unless that also checks its outputs.
    return Need.ROUTINE if tracker.rules.supplied or _is_quiet(tracker, now) else None


def _need_for_untried(tracker: ModelTracker, rest: float, now: float) -> Need | None:
    health, probes, seen = tracker.health, tracker.evidence.probes, tracker.seen
    if not probes.last_answered and rest < _gap(tracker):
        return None
    if tracker.evidence.stalled or health.down:
        return Need.STALLED
    if probes.status == ProbeStatus.INDIRECT:
        return None
    if tracker.rules.on_demand and not probes.ended and _would_delay_callers(tracker, now):
        return None  # its callers have waited for its load, and should not wait for a probe too
    if tracker.model.sequence_slots and now - seen.served_at < tracker.model.sequence_idle + _QUIET:
        return None  # a sequence may be between two steps, and its next one cannot be held back
    if tracker.model.mixes_requests:
        # Only this gateway's callers can be held back, so other clients' work must end by itself.
        ours = seen.inside or now - max(seen.served_at, seen.failed_at) < CALLERS_STAY
        if not (ours or _is_quiet(tracker, now) or rest < _STILL_SEARCHING):
            return None
    if health.state == State.ABSENT:
        return Need.SEARCH if probes.refused else Need.FIRST
    # A sample may crash the model, so a model that is serving gets it on one replica at a time.
    return (
        None
        if any(p.running and p.running.may_be_refused for p in tracker.peers())
        else Need.SEARCH
    )


def _would_delay_callers(tracker: ModelTracker, now: float) -> bool:
    seen = tracker.seen
    in_use = bool(seen.inside) or now - seen.served_at < CALLERS_STAY
    return now - tracker.evidence.created < CALLERS_STAY or (
        tracker.model.mixes_requests and in_use
    )


def _may_have_recovered(tracker: ModelTracker, rest: float) -> bool:
    """It refuses a sample that passed before it was last loaded, as when its database is down.

    The sample is sent ever more rarely, because the model may instead have been changed.
    """
    probes = tracker.evidence.probes
    refusing_for = probes.ended - probes.first_refused_at
    return bool(tracker.history.passed) and rest >= min(refusing_for, _LONGEST_RETRY_GAP)


def _is_stalled(tracker: ModelTracker, rest: float, now: float) -> bool:
    threshold = tracker.evidence.hung_after(tracker.rules, now)
    return tracker.evidence.stalled and rest >= min(threshold / 4, _gap(tracker))


def _is_quiet(tracker: ModelTracker, now: float) -> bool:
    return now - tracker.evidence.progress_at >= _QUIET


def _gap(tracker: ModelTracker) -> float:
    """The rest between two rounds. Probes take at most a tenth of a slow model's time."""
    probes, interval = tracker.evidence.probes, tracker.rules.interval
    retrying = 0 < probes.failures < MAX_FAILURES
    return max(interval / 4 if retrying else interval, 10 * probes.cost)
