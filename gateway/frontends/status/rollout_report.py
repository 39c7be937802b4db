"""The rollouts in /status. Their figures and ids are of all tenants' requests."""

import time
from datetime import UTC, datetime
from typing import Any

from gateway.config.rollout import ModelVersion, Rollout
from gateway.frontends.directory import Directory
from gateway.frontends.status.model_report import SERVING, ModelReport, name_order
from gateway.rollouts import figures, words
from gateway.rollouts.limits import sides, why_not_shadowed
from gateway.rollouts.published import STANDINGS
from gateway.rollouts.standing import Standing
from gateway.routing.aliases import Choice
from gateway.store.documents import STORE_PROBLEM


def describe_rollouts(directory: Directory, models: ModelReport) -> list[dict[str, Any]]:
    rollouts = sorted(directory.settings.rollouts.items(), key=lambda each: name_order(each[0]))
    may_use = directory.tenant.may_use
    return [_describe(directory, models, name, each) for name, each in rollouts if may_use(name)]


def _describe(
    directory: Directory, models: ModelReport, name: str, rollout: Rollout
) -> dict[str, Any]:
    worker, tenant = directory.worker, directory.tenant
    known = figures.standing_of(name, rollout, worker.link.board[STANDINGS])
    standing = known or figures.unread(rollout)
    of_sides = figures.of_sides(rollout, standing)
    barred = why_not_shadowed(rollout, directory.settings, worker.cluster.peek(sides(rollout)))

    def shown(found: dict[str, Any]) -> dict[str, Any]:
        return found if tenant.sees_errors else dict.fromkeys(found)

    def side(which: str, target: ModelVersion) -> dict[str, Any]:
        return {
            "model": target.model if tenant.may_use(target.model) else None,
            "version": target.version or None,
            "state": models.state_of_target(Choice(target.model, target.version)),
            **shown(of_sides[which]),
        }

    new = side("to", rollout.to)
    since = datetime.fromtimestamp(standing.since, UTC).isoformat(timespec="milliseconds")
    return {
        "name": name,
        "state": standing.state,
        "weight": standing.weight,
        "reason": _reason(directory, rollout, known, new["state"]) or None,
        "cause": standing.cause,
        "since": since if known else None,
        "steps": rollout.steps,
        "why_not_shadowed": barred or None,
        "from": side("from", rollout.from_),
        "to": new,
        **shown(figures.of_shadows(standing)),
    }


def _reason(directory: Directory, rollout: Rollout, standing: Standing | None, state: str) -> str:
    """Why it was rolled back, or what it waits for. `state` is that of `to`."""
    sees_figures = directory.tenant.sees_errors
    if not standing:
        return "the store has not been read yet, so callers get from"
    if standing.cause:
        return words.cause(standing) + f": {standing.reason}" * sees_figures
    if not standing.runs:
        return ""
    if directory.worker.link.board.get(STORE_PROBLEM):
        return "the store is away, so this stage lasts"
    if state not in SERVING:
        return f"to is {state}, so callers get from"
    return words.waits_for(rollout, standing, time.time()) if sees_figures else ""
