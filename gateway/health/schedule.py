"""When a probe that is due may go, without hurting a caller. No I/O; the time is passed in.

An exception in a model fails its whole batch. So a probe that may be refused gets a trial: new
callers are held, those inside Triton finish, and the probe goes in alone.
"""

from collections.abc import Collection

from gateway.health.state import ProbeStatus, State
from gateway.health.tracker import ModelTracker

_NOTICE = 0.25  # for every worker to see that callers are to be held
_LONGEST_ISOLATION = 1.5


def may_probe(
    tracker: ModelTracker, on_replica: Collection[ModelTracker], asked_at: float, now: float
) -> bool:
    """Also begins and ends trials. `neighbours` are all the watches of its replica."""
    health = tracker.health
    if health.isolated_since is not None and now - health.isolated_since > _LONGEST_ISOLATION:
        health.isolated_since = None
        if not tracker.probe_running:
            health.probe_ended = now  # callers get their turn before the next attempt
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
        if busy or now - health.isolated_since < _NOTICE:
            return False
        health.isolated_since = now + tracker.model.batch_delay
    return True


def not_paused(trackers: Collection[ModelTracker]) -> list[str]:
    """The models whose callers cannot meet a probe that is on trial."""
    held = {name for w in trackers if w.health.isolated_since is not None for name in w.batch_group}
    return sorted(
        {tracker.model.name for tracker in trackers if held.isdisjoint(tracker.batch_group)}
    )


def batch_peers_of(
    tracker: ModelTracker, on_replica: Collection[ModelTracker]
) -> list[ModelTracker]:
    """Those whose requests can share a batch with its own, itself included."""
    if not tracker.model.steps and not tracker.rules.step:
        return [tracker]
    batch_group = tracker.batch_group
    return [other for other in on_replica if not batch_group.isdisjoint(other.batch_group)]
