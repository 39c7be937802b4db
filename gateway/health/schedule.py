"""Decides when a due probe can be sent without hurting a caller. No I/O; the time is passed in.

An exception in a model fails its whole batch. So a probe that the model may refuse is isolated:
new requests are paused, those inside Triton finish, and then the probe is sent alone.
"""

from collections.abc import Collection

from gateway.health.state import ProbeStatus, State
from gateway.health.tracker import ModelTracker

_PAUSE_PROPAGATION = 0.25  # the time that every worker needs to see that a model is paused
_LONGEST_ISOLATION = 1.5


def may_probe(
    tracker: ModelTracker, on_replica: Collection[ModelTracker], asked_at: float, now: float
) -> bool:
    """Also begins and ends isolation. `on_replica` holds all the trackers of the same replica."""
    health = tracker.health
    if health.isolated_since is not None and now - health.isolated_since > _LONGEST_ISOLATION:
        health.isolated_since = None
        if not tracker.probe_running:
            health.probe_ended = now  # let the paused requests run before the next try
    if tracker.probe_running:
        return False
    batch_peers = batch_peers_of(tracker, on_replica)
    busy = any(other.observations.busy for other in batch_peers)
    if not health.wants_probe(tracker.rules, now, busy, asked_at):
        if health.state != State.ABSENT:
            health.isolated_since = None
        return False
    # Two ensembles that share a step could fail each other's probe.
    if any(
        other.probe_running and now - other.probe_sent < _LONGEST_ISOLATION for other in batch_peers
    ):
        return False
    may_be_refused = health.probe_status != ProbeStatus.ACCEPTED or health.failures > 0
    if tracker.model.mixes_requests and may_be_refused and not health.down:
        health.isolated_since = health.isolated_since or now
        if busy or now - health.isolated_since < _PAUSE_PROPAGATION:
            return False
        health.isolated_since = now + tracker.model.batch_delay
    return True


def not_paused(trackers: Collection[ModelTracker]) -> list[str]:
    """The models whose requests cannot share a batch with an isolated probe."""
    paused = {
        name for t in trackers if t.health.isolated_since is not None for name in t.batch_group
    }
    return sorted(
        {tracker.model.name for tracker in trackers if paused.isdisjoint(tracker.batch_group)}
    )


def batch_peers_of(
    tracker: ModelTracker, on_replica: Collection[ModelTracker]
) -> list[ModelTracker]:
    """The trackers whose requests can share a batch with `tracker`'s, including itself."""
    if not tracker.model.steps and not tracker.rules.step:
        return [tracker]
    batch_group = tracker.batch_group
    return [other for other in on_replica if not batch_group.isdisjoint(other.batch_group)]
