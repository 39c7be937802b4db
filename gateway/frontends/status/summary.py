"""Answers "is it working?" in one sentence, by the rule in outlook.py, and lists the problems."""

from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status import faults
from gateway.frontends.status.faults import Problem
from gateway.frontends.status.model_report import DEGRADED, LOADING, SERVING, UNLOADED, WELL
from gateway.frontends.status.outlook import Lately, Outlook, outlook, overall
from gateway.frontends.status.request_faults import Requests
from gateway.health.state import Cause, State
from gateway.health.worker_news import ASKING
from gateway.routing.aliases import listed
from gateway.runtime.setup import SUPERVISOR
from gateway.triton.failures import RESTRICTION
from gateway.triton.restrictions import Protocol

_HEADS = {
    "ok": "Working",
    DEGRADED: "Partly working",
    "down": "Not working",
    "starting": "Starting",
}

Entries = list[dict[str, Any]]


def summarize(
    directory: Directory, requests: Requests, models: Entries, aliases: Entries, rollouts: Entries
) -> dict[str, Any]:
    """Also marks the models and aliases whose requests go wrong, and puts advice in their rows."""
    names = {each["name"]: each for each in (*models, *aliases)}  # an alias hides a model's name
    reached, unreached = faults.of_models(directory, aliases)
    problems = [*faults.of_replicas(directory), *reached, *faults.of_aliases(directory, aliases)]
    problems += faults.of_loads(directory, models)
    problems += requests.of_targets(aliases, _named(problems))
    for problem in requests.of_versions(models, _named(problems)):
        problems.append(problem)
        if (entry := names[problem.model])["state"] in WELL:
            entry["state"] = DEGRADED

    state, problems = _judge(directory, requests, names, problems)
    state, problems = _of_gateway(directory, requests, state, problems) or (state, problems)
    if state != "ok":
        more = len(problems) - 1
        sentence = f"{_HEADS[state]}: {problems[0].what}"
        sentence += f", and {more} more problem{'s' * (more > 1)}" * bool(more)
    elif faults.is_scaled_to_zero(directory):
        sentence = "Scaled to zero: no Triton serves, so a request would wait for one"
    else:
        states = [names[each["name"]]["state"] for each in models or aliases]
        sentence = f"Working: {_counted(states)}"

    problems += unreached
    problems += faults.of_upkeep(directory, rollouts, says_unready=not problems)
    problems += requests.of_other_rates()
    for problem in () if directory.tenant.sees_errors else problems:
        problem.fix = problem.callers_fix or "tell an admin"
    _advise_in_rows(models, problems)
    shown = [{k: v for k, v in vars(each).items() if k != "callers_fix"} for each in problems]
    ready = not directory.worker.health.why_not_ready()
    return {"state": state, "ready": ready, "summary": f"{sentence}.", "problems": shown}


def _named(problems: list[Problem]) -> set[str | None]:
    return {each.model for each in problems if each.model}


def _judge(
    directory: Directory, requests: Requests, names: dict[str, Any], known: list[Problem]
) -> tuple[str, list[Problem]]:
    """The state by the rule, and the problems with those that the rule adds to the `known`."""
    missing, starting = list(faults.of_required(directory)), _starting(directory)
    if not names and directory.access.allows(Protocol.REPOSITORY):  # or else they are only hidden
        if any(map(directory.tenant.may_use, directory.worker.cluster.names())):
            return "starting", known  # health has yet to hear of them
        return "down", known or missing or [faults.no_model()]

    problems, by_name = [*known, *missing], requests.by_name()
    outlooks = dict.fromkeys((str(each.model) for each in missing), Outlook.FAILS)
    for name, entry in names.items():
        state, got = entry["state"], by_name.get(name, Lately())
        outlooks[name] = found = outlook(state, got, state == State.ABSENT and name in starting)
        # One that is degraded has its problem already, but that does not say why all fail.
        if state in {Outlook.FAILS: SERVING, Outlook.PARTLY: WELL}.get(found, ()):
            entry["state"] = DEGRADED
            problems.append(requests.of_name(name, got))
    sick = [name for name, each in outlooks.items() if each in (Outlook.PARTLY, Outlook.FAILS)]
    if sick and not problems:  # the cause is in a model that the viewer may not see
        what = f'{faults.kind_of(directory.settings, sick[0])} "{sick[0]}"'
        fix = "read the events and the log"
        problems = [Problem(f"{what} is {names[sick[0]]['state']}", faults.ADMIN_ONLY, fix)]
    if not sick and (requests.whole.errors or requests.whole.overloaded):
        problems.append(requests.of_whole())
    return overall(outlooks.values(), requests.whole), [*problems, *requests.of_own_rate()]


def _of_gateway(
    directory: Directory, requests: Requests, state: str, problems: list[Problem]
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
        first = Problem(what, "the gateway's coordinator does not answer", fix)
        return "down" if state == "down" else DEGRADED, [first, *problems]
    if faults.is_scaled_to_zero(directory):
        if waiting := list(faults.of_replicas(directory)):
            return "starting", waiting
        none_came = worker.link.board[ASKING] and requests.whole.errors
        return ("down", [requests.of_no_triton()]) if none_came else ("ok", [])
    replicas = worker.cluster.replicas.values()
    has_run = any(each.epoch for each in replicas)
    is_loading = not (has_run or any(each.problem.startswith(RESTRICTION) for each in replicas))
    if state == "starting" or (worker.link.board.get(SUPERVISOR).repository and is_loading):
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
    aliases = directory.settings.aliases if models else {}
    return models | {a for a in aliases if any(t.model in models for t in listed(aliases, a))}


def _advise_in_rows(models: Entries, problems: list[Problem]) -> None:
    fixes = {(each.model, each.version, each.replica): each.fix for each in problems}
    named = _named(problems)
    for model in (each for each in models if each["name"] in named):
        for version in model["versions"]:
            for replica in version["replicas"]:
                place = model["name"], version["version"], replica["replica"]
                replica["fix"] = fixes.get(place, replica["fix"])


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
