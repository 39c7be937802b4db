"""Says where a rollout stands. Any tenant may read a headline, so it holds no figure."""

from gateway.config.rollout import Rollout
from gateway.rollouts.judge import Cause
from gateway.rollouts.standing import Standing, State

_CAUSES = {
    Cause.ERRORS: "the new version fails more often",
    Cause.DISAGREEMENT: "the new version's answers disagree",
    Cause.LATENCY: "the new version is slower",
    Cause.HEALTH: "the new version is hung or has failed",
}


def cause(standing: Standing) -> str:
    return _CAUSES[standing.cause] if standing.cause else ""


def headline(standing: Standing) -> str:
    """It follows the rollout's name."""
    return {
        State.SHADOWING: "is shadowing",
        State.STEPPING: f"sends {standing.stage:g}% of its callers to the new version",
        State.DONE: "is done",
        State.ROLLED_BACK: f"was rolled back, as {cause(standing)}",
    }[standing.state]


def waits_for(rollout: Rollout, standing: Standing, now: float) -> str:
    """What keeps it in its stage."""
    if (done := standing.tally.new.requests) < rollout.step_requests:
        return f"to has had {done} of this stage's {rollout.step_requests} requests"
    if doubt := standing.judge(rollout).doubt(standing.tally):
        return f"more requests must show whether this is chance: {doubt.reason}"
    left = max(standing.since + rollout.step_ms / 1000 - now, 0)
    return f"this stage lasts another {left:.0f} s"
