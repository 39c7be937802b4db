"""A rollout's figures, as /status and /metrics show them. No I/O."""

from collections.abc import Mapping
from typing import Any

from gateway.config.rollout import Rollout
from gateway.rollouts.standing import Standing, State
from gateway.rollouts.tally import Side, quantile


def standing_of(
    name: str, rollout: Rollout, standings: Mapping[str, tuple[str, Standing]]
) -> Standing | None:
    key, standing = standings.get(name, ("", None))
    return standing if key == rollout.key else None


def unread(rollout: Rollout) -> Standing:
    """Stands in while the store has never been read."""
    return Standing(State.SHADOWING if rollout.shadow else State.STEPPING)


def of_sides(rollout: Rollout, standing: Standing) -> dict[str, dict[str, Any]]:
    """Those that the judge compares: of the present stage, or of the last."""
    judge = standing.judge(rollout)
    old = judge.reference(standing.tally)

    def figures(side: Side) -> dict[str, Any]:
        errors, requests = judge.errors(side, old)
        times = {"p50_ms": quantile(side.ran, 0.5), "p95_ms": quantile(side.ran, 0.95)}
        millis = {name: each and round(1000 * each, 2) for name, each in times.items()}
        return {"requests": requests, "errors": errors, **millis}

    return {"from": figures(old), "to": figures(standing.tally.new)}


def of_shadows(standing: Standing) -> dict[str, Any]:
    tally = standing.shadowed or standing.tally
    return {
        "compared": tally.compared,
        "disagreed": tally.disagreed,
        "agreement": round(1 - tally.disagreed / tally.compared, 6) if tally.compared else None,
        "dropped": tally.dropped,
        "disagreeing_requests": tally.ids,
    }
