"""Finds the generated probes that have crashed, hung or broken their model. No I/O."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gateway.health.evidence import MAX_FAILURES
from gateway.health.probes import SUPPLIED, Outcome, ProbeResult
from gateway.triton.messages import STICKY_FAULT

if TYPE_CHECKING:
    from gateway.health.probe_order import ProbeOrder
    from gateway.health.tracker import ModelTracker

_CRASHES_WITHIN = 2.5  # a Triton that dies this soon after a probe was sent has died of it


def note_loss(order: ProbeOrder, outcome: Outcome, now: float) -> None:
    """The probe has got no answer."""
    evidence, history = order.tracker.evidence, order.tracker.history
    crashed = outcome is Outcome.CRASHED or now - order.sent_at < _CRASHES_WITHIN
    hung = bool(evidence.hung_for)
    if order.random_integers:
        history.random_integers_harm |= crashed or (hung and not history.random_integers_passed)
    elif order.sample != SUPPLIED and order.sample not in evidence.probes.refused:
        history.record_loss(order.sample, to_blame=crashed or hung)


def note_refusal(order: ProbeOrder, result: ProbeResult, after_random_integers: bool) -> None:
    """One sample's error names a sticky fault, and the next sample's shows that it has stuck."""
    tracker = order.tracker
    evidence, probes, history = tracker.evidence, tracker.evidence.probes, tracker.history
    if after_random_integers:  # the plain sample used to pass
        history.random_integers_harm |= probes.refuses_random_integers
    elif order.sample == SUPPLIED or not STICKY_FAULT.search(result.error):
        return
    elif order.random_integers:  # the cache would answer the plain sample
        history.random_integers_harm = evidence.sticky_fault = True
        probes.error = result.error
    elif _may_have_tripped(tracker):
        untried = set(tracker.samples()) - {order.sample, *probes.refused}
        if probes.tripped_by or not untried:
            history.tripped = evidence.sticky_fault = True
        probes.tripped_by = probes.tripped_by or order.sample


def _may_have_tripped(tracker: ModelTracker) -> bool:
    """A model that has never worked, and got only floats or text, may be broken by itself."""
    integers = any("INT" in spec.datatype for spec in tracker.model.usual_inputs)
    return not tracker.history.passed and (
        integers or tracker.evidence.serves or tracker.had_served
    )


def note_callers_errors(tracker: ModelTracker) -> None:
    """They may be forged, so they count only where a probe has met the fault too."""
    evidence, probes, seen = tracker.evidence, tracker.evidence.probes, tracker.seen
    only_fails = seen.served_at < max(probes.first_refused_at, evidence.created) < seen.failed_at
    if evidence.sticky_before_reload and only_fails and STICKY_FAULT.search(seen.error):
        evidence.sticky_fault, probes.error = True, "its reload has not cleared the fault"
    same = bool(probes.refused and probes.error and probes.error.endswith(seen.error))
    blameless = tracker.known_sample or tracker.history.passed or tracker.history.tripped
    suspect = only_fails and same and seen.failed >= MAX_FAILURES and not blameless
    evidence.maybe_tripped = suspect and not tracker.serves_others
