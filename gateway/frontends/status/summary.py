"""Answers "is it working?" in one sentence, by the rule in outlook.py, and lists the problems."""

from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status import faults
from gateway.frontends.status.faults import Problem
from gateway.frontends.status.figures import Grouped
from gateway.frontends.status.model_report import DEGRADED, LOADING, UNLOADED, WELL
from gateway.frontends.status.outlook import Lately, Outlook, lately, outlook, overall
from gateway.health.state import Cause, State
from gateway.runtime.setup import SUPERVISOR
from gateway.telemetry.recent import STEP, Series, Traffic

_HEADS = {
    "ok": "Working",
    DEGRADED: "Partly working",
    "down": "Not working",
    "starting": "Starting",
}

Entries = list[dict[str, Any]]


def summarize(
    directory: Directory, traffic: Traffic, models: Entries, aliases: Entries, rollouts: Entries
) -> dict[str, Any]:
    """Also marks the models and aliases whose requests go wrong."""
    monitor, tenant = directory.worker.health, directory.tenant
    of_models = _lately(traffic, lambda series: series.model)
    of_aliases = _lately(traffic, lambda series: series.alias)
    own = _lately(traffic, lambda series: series.tenant).get(tenant.name, Lately())
    starting = _starting(directory)

    # An alias hides a model of the same name.
    names = {m["name"]: ("model", m, of_models.get(m["name"], Lately())) for m in models}
    names |= {a["name"]: ("alias", a, of_aliases.get(a["name"], Lately())) for a in aliases}
    outlooks = {
        name: outlook(entry["state"], got, entry["state"] == State.ABSENT and name in starting)
        for name, (_, entry, got) in names.items()
    }
    reached, unreached = faults.of_models(directory, aliases)
    missing = list(faults.of_required(directory))
    problems = [*faults.of_replicas(directory), *reached, *missing, *faults.of_aliases(aliases)]
    problems += faults.of_loads(directory, models)
    problems += faults.of_targets(aliases, {each.model for each in problems})
    for name, (kind, entry, got) in names.items():
        if entry["state"] in WELL and outlooks[name] in (Outlook.PARTLY, Outlook.FAILS):
            entry["state"] = DEGRADED
            problems.append(faults.of_traffic(kind, name, got))
    if own.share(own.rate_limited):
        problems.append(faults.of_rate(own))

    state = overall([*outlooks.values(), *[Outlook.FAILS] * len(missing)], own)
    if of_gateway := _of_gateway(directory, state, problems):
        state, problems = of_gateway
    elif state != "ok" and not problems:  # the cause is in a model that the viewer may not see
        name = next(n for n, each in outlooks.items() if each in (Outlook.PARTLY, Outlook.FAILS))
        kind, entry, _ = names[name]
        problems = [Problem(f'{kind} "{name}" is {entry["state"]}', faults.ADMIN_ONLY, "")]

    if state != "ok":
        more = len(problems) - 1
        sentence = f"{_HEADS[state]}: {problems[0].what}"
        sentence += f", and {more} more problem{'s' * (more > 1)}" * bool(more)
    elif faults.is_scaled_to_zero(directory):
        sentence = "Scaled to zero: no Triton serves, so a request would wait for one"
    else:
        states = [names[each["name"]][1]["state"] for each in models or aliases]
        sentence = f"Working: {_counted(states)}"

    problems += unreached
    problems += faults.of_upkeep(directory, rollouts, says_unready=not problems)
    for problem in () if tenant.sees_errors else problems:
        problem.fix = problem.callers_fix or "tell an admin"
    listed = [{k: v for k, v in vars(each).items() if k != "callers_fix"} for each in problems]
    ready = not monitor.why_not_ready()
    return {"state": state, "ready": ready, "summary": f"{sentence}.", "problems": listed}


def _of_gateway(
    directory: Directory, state: str, problems: list[Problem]
) -> tuple[str, list[Problem]] | None:
    """What holds for every name, whatever its last known state."""
    worker, monitor = directory.worker, directory.worker.health
    if monitor.draining:
        first = Problem(
            "the gateway is shutting down", "it was told to stop", "use another gateway"
        )
        first.callers_fix = first.fix
        return "down", [first, *problems]
    if not monitor.has_coordinator:
        what = "health, settings and keys no longer follow their changes"
        fix = "read the log; if this lasts, restart the gateway"
        first = Problem(what, monitor.why_not_ready(), fix)
        return "down" if state == "down" else DEGRADED, [first, *problems]
    if faults.is_scaled_to_zero(directory):
        waiting = list(faults.of_replicas(directory))
        return "starting" if waiting else "ok", waiting
    replicas = worker.cluster.replicas.values()
    has_run = any(each.epoch for each in replicas)
    if state == "starting" or (worker.link.board.get(SUPERVISOR).repository and not has_run):
        fix = "wait; if this lasts, look for errors in Triton's log"
        why = "no model has passed its first probe yet" if has_run else "it does not listen yet"
        return "starting", [Problem("Triton is loading its models", why, fix, callers_fix="wait")]
    if not any(each.up for each in monitor.snapshot.replicas.values()):
        return "down", problems or [faults.unready(directory)]
    return None


def _starting(directory: Directory) -> set[str]:
    """The models that await their first probe, and the aliases that lead to one."""
    found = directory.worker.health.snapshot.all_models()
    models = {each.name for each in found if each.cause == Cause.FIRST_PROBE}
    aliases = directory.settings.aliases.items()
    return models | {name for name, targets in aliases if any(t.model in models for t in targets)}


def _lately(traffic: Traffic, key: Callable[[Series], Hashable]) -> dict[Any, Lately]:
    troubled = Grouped(traffic, key).with_trouble()
    return {name: lately(steps, monotonic() % STEP) for name, steps in troubled.items()}


def _counted(states: list[str]) -> str:
    models, cold = len(states), states.count(UNLOADED) + states.count(LOADING)
    if waiting := cold + states.count(State.ABSENT):
        rest = "load on demand" if cold else "are starting"
        ready = models - waiting
        return (
            f"{ready} of {models} models {'is' if ready == 1 else 'are'} ready, and the rest {rest}"
        )
    words = {0: "the gateway is ready", 1: "the model is ready", 2: "both models are ready"}
    return words.get(models, f"all {models} models are ready")
