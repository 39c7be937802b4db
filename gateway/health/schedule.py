"""When a probe that is due may go, without hurting a caller. No I/O; the time is passed in.

An exception in a model fails its whole batch. So a probe that may be refused gets a trial: new
callers are held, those inside Triton finish, and the probe goes in alone.
"""

from collections.abc import Collection

from gateway.health.state import Probing, State
from gateway.health.tracker import Watch

_NOTICE = 0.25  # for every worker to see that callers are to be held
_LONGEST_TRIAL = 1.5


def may_probe(watch: Watch, neighbours: Collection[Watch], asked_at: float, now: float) -> bool:
    """Also begins and ends trials. `neighbours` are all the watches of its replica."""
    health = watch.health
    if health.trial_since is not None and now - health.trial_since > _LONGEST_TRIAL:
        health.trial_since = None
        if not watch.probe_running:
            health.probe_ended = now  # callers get their turn before the next attempt
    if watch.probe_running:
        return False
    relatives = relatives_of(watch, neighbours)
    busy = any(other.evidence.busy for other in relatives)
    if not health.wants_probe(watch.rules, now, busy, asked_at):
        if health.state != State.ABSENT:
            health.trial_since = None
        return False
    # Two ensembles that share a step could fail each other's probe.
    if any(other.probe_running and now - other.probe_sent < _LONGEST_TRIAL for other in relatives):
        return False
    may_be_refused = health.probing != Probing.ACCEPTED or health.failures > 0
    if watch.model.mixes_requests and may_be_refused and not health.down:
        health.trial_since = health.trial_since or now
        if busy or now - health.trial_since < _NOTICE:
            return False
        health.trial_since = now + watch.model.batch_delay
    return True


def unheld(watches: Collection[Watch]) -> list[str]:
    """The models whose callers cannot meet a probe that is on trial."""
    held = {name for w in watches if w.health.trial_since is not None for name in w.family}
    return sorted({watch.model.name for watch in watches if held.isdisjoint(watch.family)})


def relatives_of(watch: Watch, neighbours: Collection[Watch]) -> list[Watch]:
    """Those whose requests can share a batch with its own, itself included."""
    if not watch.model.steps and not watch.rules.step:
        return [watch]
    family = watch.family
    return [other for other in neighbours if not family.isdisjoint(other.family)]
