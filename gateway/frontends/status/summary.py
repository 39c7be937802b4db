"""Answers "is it working?" in one sentence, and lists each problem with what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

from gateway.frontends.directory import Directory
from gateway.frontends.status.model_report import DEGRADED, LOADING, SERVING, UNLOADED
from gateway.frontends.status.problems import problem_for
from gateway.health import explain
from gateway.health.state import ModelHealth, State
from gateway.health.worker_news import QUEUED
from gateway.loading.published import LEDGER, may_be_absent
from gateway.runtime.setup import SUPERVISOR
from gateway.runtime.supervised import failing_loops
from gateway.store.documents import STORE_PROBLEM
from gateway.telemetry.recent import LAST_SECONDS, STEP
from gateway.telemetry.reports import FAILING_LOOPS
from gateway.triton.failures import RESTRICTION

_ADMIN_ONLY = "an admin sees why"
# A model that passes its probes is still not working if this many of its requests go wrong.
_BAD_SHARE, _BAD_REQUESTS = 0.1, 5
_BAD_RATES = {
    "errors_per_second": ("fails", "read its last error in its row, or in the log"),
    "refusals_per_second": ("refuses", "give it more instances or replicas, or send it less"),
}


@dataclass(slots=True)
class Problem:
    what: str
    reason: str
    fix: str
    since: str | None = None
    model: str | None = None
    version: str | None = None
    replica: str | None = None


def summarize(
    directory: Directory,
    models: list[dict[str, Any]],
    aliases: list[dict[str, Any]],
    rollouts: list[dict[str, Any]],
    refused: str,
) -> dict[str, Any]:
    """`refused` is why the config file is not in use. Marks models whose requests go wrong."""
    monitor, tenant = directory.worker.health, directory.tenant
    not_ready = monitor.why_not_ready()
    problems = [*_of_replicas(directory), *_of_models(directory), *_of_missing(directory, aliases)]
    problems += [*_of_loads(directory, models), *_of_traffic(models), *_of_loops(directory)]
    problems += _of_targets(aliases, {each.model for each in problems})
    if monitor.draining or not monitor.has_coordinator or (not_ready and not problems):
        problems.insert(0, _unready(directory, not_ready, models))

    serves = any(each["state"] in SERVING for each in (*models, *aliases))
    if not problems and _is_scaled_to_zero(directory):
        state, sentence = "ok", "Scaled to zero: no Triton serves, so a request would wait for one"
    elif not problems:
        state, sentence = "ok", f"Working: {_counted([each['state'] for each in models])}"
    elif serves and not monitor.draining:
        state, sentence = DEGRADED, f"Partly working: {problems[0].what}"
    else:
        state, sentence = "down", f"Not working: {problems[0].what}"
    if len(problems) > 1:
        sentence += f", and {len(problems) - 1} more problem" + "s" * (len(problems) > 2)
    if refused:
        why = refused if tenant.sees_errors else _ADMIN_ONLY
        fix = "correct the file; `triton-gateway check --config FILE` tests it"
        problems.append(Problem("the config file was refused, so the old settings stay", why, fix))
    if away := directory.worker.link.board.get(STORE_PROBLEM):
        why, fix = away if tenant.sees_errors else _ADMIN_ONLY, "bring the store back"
        problems.append(Problem("the store is away, so gateways do not act as one", why, fix))
    for each in (each for each in rollouts if each["state"] == "rolled_back"):
        fix = f"name a better version as rollouts.{each['name']}.to, or raise its attempt"
        what = f'rollout "{each["name"]}" was rolled back'
        problems.append(Problem(what, each["reason"], fix, each["since"]))
    return {"state": state, "ready": not not_ready, "summary": f"{sentence}.", "problems": problems}


def _is_scaled_to_zero(directory: Directory) -> bool:
    """A Triton that is frozen, or refuses the gateway's secret, is there and has a fault."""
    cluster = directory.worker.cluster
    faulty = (
        r.frozen_since or r.problem.startswith(RESTRICTION) for r in cluster.replicas.values()
    )
    return directory.settings.scale_to_zero and not (cluster.serves_since or any(faulty))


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


def _of_replicas(directory: Directory) -> Iterator[Problem]:
    fix = "start Triton, or check that the gateway was given its gRPC port"
    if directory.worker.link.board.get(SUPERVISOR).repository:
        fix = "wait, as the gateway starts it; if this lasts, read the events and the log"
    replicas = directory.worker.health.snapshot.replicas
    if _is_scaled_to_zero(directory):
        if directory.worker.link.board[QUEUED]:
            why = "; ".join(f"{at}: {each.problem or 'no model'}" for at, each in replicas.items())
            fix = "wait while one starts; if none does, check the autoscaler and the setting triton"
            yield Problem("requests are waiting for a Triton", why, fix)
        return
    for address, replica in replicas.items():
        if not replica.up:
            what, since = f"Triton at {address} is not reachable", explain.wall_time(replica.since)
            yield Problem(what, replica.problem, fix, since, replica=address)


def _of_models(directory: Directory) -> Iterator[Problem]:
    tenant, replicas = directory.tenant, directory.worker.health.snapshot.replicas
    sick = [
        (address, health)
        for address, replica in replicas.items()
        for health in replica.models.values()
        if (health.down or health.evidence.ejected) and replica.up and tenant.may_use(health.name)
    ]
    newest = {address: replicas[address].newest() for address in {each[0] for each in sick}}
    for address, health in sorted(sick, key=lambda each: (not each[1].down, each[1].since)):
        label = explain.label(health, newest[address][health.name] is health)
        yield _of_model(label, address, health, tenant.sees_errors)


def _of_model(label: str, address: str, health: ModelHealth, quote: bool) -> Problem:
    if health.down:
        what, since = f"{label} {explain.predicate(health)} on {address}", health.since
        reason, fix = explain.reason(health, quote), explain.fix(health)
    else:
        what, since = f"{label} is ejected on {address}", health.evidence.error_at
        reason, fix = "it fails requests that another replica serves", "read this replica's log"
    when = explain.wall_time(since)
    return Problem(what, reason, fix, when, health.name, health.version, address)


def _of_missing(directory: Directory, aliases: list[dict[str, Any]]) -> Iterator[Problem]:
    snapshot, settings = directory.worker.health.snapshot, directory.settings
    if not any(replica.up for replica in snapshot.replicas.values()):
        return
    required = settings.health.required_models
    if isinstance(required, list):
        absent = may_be_absent(directory.worker.link.board, settings.loading.on_demand)
        excused = snapshot.names().union(settings.aliases, absent)
        for name in sorted(set(required) - excused):
            if directory.tenant.may_use(name):
                fix = "load it, or take it out of health.required_models"
                yield Problem(f'model "{name}" is not loaded', "it is required", fix, model=name)
    for alias in aliases:
        sick = [t for t in alias["targets"] if t["configured_share"] and t["state"] not in SERVING]
        # A target that is hung or has failed is listed by itself, if the tenant may use it.
        if sick := [t for t in sick if t["state"] == State.ABSENT or not t["model"]]:
            how = "has a target that does not serve" if alias["state"] in SERVING else "is down"
            reason = "; ".join(f"{_label(each)} is {each['state']}" for each in sick)
            fix = f"load or mend that model, or change aliases.{alias['name']}"
            yield Problem(f'alias "{alias["name"]}" {how}', reason, fix)


def _of_targets(aliases: list[dict[str, Any]], listed: set[str | None]) -> Iterator[Problem]:
    """A canary's errors are too few to mark its model. Those `listed` have a problem already."""
    for alias in aliases:
        for target in alias["targets"]:
            if target["failing"] and target["configured_share"]:
                if target["model"] and target["model"] in listed:
                    continue
                yield Problem(
                    f'alias "{alias["name"]}" has a target that fails',
                    f"{_label(target)} failed {target['errors']} of {target['requests']} requests "
                    "in the last minute",
                    "read its last error in its model's row, or take its weight away",
                )


def _of_loads(directory: Directory, models: list[dict[str, Any]]) -> Iterator[Problem]:
    failures = directory.worker.link.board.get(LEDGER).failures
    for name in (each["name"] for each in models if not each["versions"]):
        for address, (backoff, ends_at, reason) in failures.get(name, {}).items():
            yield Problem(
                f'model "{name}" failed to load on {address}',
                reason if directory.tenant.sees_errors else _ADMIN_ONLY,
                "mend the model's files or config, and load it again",
                explain.wall_time(ends_at - backoff),
                name,
                replica=address,
            )


def _of_loops(directory: Directory) -> Iterator[Problem]:
    for name, failure in (directory.worker.link.board.get(FAILING_LOOPS) | failing_loops()).items():
        yield Problem(
            f'the gateway\'s background loop "{name}" keeps failing',
            failure.error if directory.tenant.sees_errors else _ADMIN_ONLY,
            "read the log; it goes on by itself once the cause has gone",
            explain.wall_time(failure.since),
        )


def _label(target: dict[str, Any]) -> str:
    name = f'model "{target["model"]}"' if target["model"] else "a target"
    return name + (f" version {target['version']}" if target["version"] else "")


def _of_traffic(models: list[dict[str, Any]]) -> Iterator[Problem]:
    for model in models:
        for rate, (verb, fix) in _BAD_RATES.items():
            bad, whole = model[rate], model["requests_per_second"]
            if rate == "refusals_per_second":  # a tenant past its rate is no fault of the model's
                bad -= model["rate_limited_per_second"]
            is_bad = bad * LAST_SECONDS >= _BAD_REQUESTS and bad >= _BAD_SHARE * whole
            if is_bad and model["state"] in (State.HEALTHY, State.UNVERIFIED):
                model["state"], steps = DEGRADED, model["history"][rate].tolist()[:-1]
                lasted = STEP * [*reversed(steps), 0].index(0) + monotonic() % STEP
                yield Problem(
                    f'model "{model["name"]}" {verb} {bad / whole:.0%} of its requests',
                    f"that is {bad:.3g} a second, over the last {LAST_SECONDS} s",
                    fix,
                    explain.wall_time(monotonic() - lasted),
                    model["name"],
                )


def _unready(directory: Directory, not_ready: str, models: list[dict[str, Any]]) -> Problem:
    monitor, tenant = directory.worker.health, directory.tenant
    if monitor.draining:
        return Problem("the gateway is shutting down", "it was told to stop", "use another gateway")
    if not monitor.has_coordinator:
        what = "health, settings and keys no longer follow their changes"
        return Problem(what, not_ready, "read the log; if this lasts, restart the gateway")
    reason = problem_for(tenant, monitor, not_ready)
    if any(each["state"] == State.ABSENT for each in models) or not monitor.snapshot.replicas:
        fix = "wait; if this lasts, look for errors in Triton's log"
        return Problem("the gateway is starting", reason, fix)
    fix = (
        "run `triton-gateway doctor` with the same settings"
        if tenant.sees_errors
        else "tell an admin"
    )
    return Problem("the gateway is not ready", reason, fix)
