"""Each problem that one viewer may know of, with what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.config.settings import Settings
from gateway.frontends.directory import Directory
from gateway.frontends.status.model_report import SERVING
from gateway.frontends.status.problems import problem_for
from gateway.health import explain
from gateway.health.state import ModelHealth, State
from gateway.health.worker_news import QUEUED
from gateway.loading.published import LEDGER, may_be_absent
from gateway.runtime.setup import RELOADS, SUPERVISOR
from gateway.runtime.supervised import failing_loops
from gateway.store.documents import STORE_PROBLEM
from gateway.telemetry.reports import FAILING_LOOPS
from gateway.triton.failures import RESTRICTION

ADMIN_ONLY = "an admin sees why"


@dataclass
class Problem:
    what: str
    reason: str
    fix: str
    since: str | None = None
    model: str | None = None
    version: str | None = None
    replica: str | None = None
    callers_fix: str = ""  # for a viewer who is no admin


def of_upkeep(
    directory: Directory, rollouts: list[dict[str, Any]], says_unready: bool
) -> Iterator[Problem]:
    """These fail no request by themselves, so they leave the first sentence alone."""
    board, sees = directory.worker.link.board, directory.tenant.sees_errors
    if says_unready and sees and directory.worker.health.why_not_ready():
        yield unready(directory)
    yield from _of_loops(directory)
    if refused := board.get(RELOADS).problem:
        fix = "correct the file; `triton-gateway check --config FILE` tests it"
        what = "the config file was refused, so the old settings stay"
        yield Problem(what, refused if sees else ADMIN_ONLY, fix)
    if away := board.get(STORE_PROBLEM):
        what = "the store is away, so gateways do not act as one"
        yield Problem(what, away if sees else ADMIN_ONLY, "bring the store back")
    for each in (each for each in rollouts if each["state"] == "rolled_back"):
        fix = f"name a better version as rollouts.{each['name']}.to, or raise its attempt"
        what = f'rollout "{each["name"]}" was rolled back'
        yield Problem(what, each["reason"], fix, each["since"])


def is_scaled_to_zero(directory: Directory) -> bool:
    """A Triton that is frozen, or refuses the gateway's secret, is there and has a fault."""
    cluster = directory.worker.cluster
    faulty = (
        r.frozen_since or r.problem.startswith(RESTRICTION) for r in cluster.replicas.values()
    )
    return directory.settings.scale_to_zero and not (cluster.serves_since or any(faulty))


def of_replicas(directory: Directory) -> Iterator[Problem]:
    fix = "start Triton, or check that the gateway was given its gRPC port"
    if directory.worker.link.board.get(SUPERVISOR).repository:
        fix = "wait, as the gateway starts it; if this lasts, read the events and the log"
    replicas = directory.worker.health.snapshot.replicas
    if is_scaled_to_zero(directory):
        if directory.worker.link.board[QUEUED]:
            why = "; ".join(f"{at}: {each.problem or 'no model'}" for at, each in replicas.items())
            fix = "wait while one starts; if none does, check the autoscaler and the setting triton"
            yield Problem("requests are waiting for a Triton", why, fix, callers_fix="wait")
        return
    for address, replica in replicas.items():
        if not replica.up:
            what, since = f"Triton at {address} is not reachable", explain.wall_time(replica.since)
            problem = Problem(what, replica.problem, fix, since, replica=address)
            if replica.problem.startswith(RESTRICTION):
                problem.what = f"Triton at {address} refuses the gateway's calls"
                problem.reason, _, problem.fix = replica.problem.partition("; ")
            yield problem


def of_models(
    directory: Directory, aliases: list[dict[str, Any]]
) -> tuple[list[Problem], list[Problem]]:
    """Those that requests reach, and the versions to which an alias of their name sends none."""
    tenant, settings = directory.tenant, directory.settings
    replicas = directory.worker.health.snapshot.replicas
    sick = [
        (address, health)
        for address, replica in replicas.items()
        for health in replica.models.values()
        if (health.down or health.evidence.ejected) and replica.up and tenant.may_use(health.name)
    ]
    newest = {address: replicas[address].newest() for address in {each[0] for each in sick}}
    found: tuple[list[Problem], list[Problem]] = [], []
    for address, health in sorted(sick, key=lambda each: (not each[1].down, each[1].since)):
        is_newest = newest[address][health.name] is health
        leading = [(a, t) for a in aliases for t in a["targets"] if _is(t, health, is_newest)]
        is_hidden = health.name in settings.aliases
        versions = sum(each.name == health.name for each in replicas[address].models.values())
        label = explain.label(health, versions == 1 and not is_hidden)
        problem = _of_model(label, address, health, tenant.sees_errors)
        for alias, target in leading:
            if alias["state"] in SERVING and target["state"] not in SERVING:
                problem.fix = way_around(settings, alias["name"])
        if is_hidden and not leading:
            problem.fix = "mend or unload this version; only requests that name it are sent there"
        found[is_hidden and not leading].append(problem)
    return found


def _is(target: dict[str, Any], health: ModelHealth, is_newest: bool) -> bool:
    versions = (health.version, None) if is_newest else (health.version,)
    is_same = target["model"] == health.name and target["version"] in versions
    return is_same and target["configured_share"] > 0


def kind_of(settings: Settings, name: str) -> str:
    return (
        "rollout" if name in settings.rollouts else "alias" if name in settings.aliases else "model"
    )


def way_around(settings: Settings, name: str) -> str:
    """For a bad target of this alias. A rollout sets its own weights."""
    if name in settings.rollouts:
        return f"mend it, or name another in rollouts.{name}"
    return f'take its weight away in the alias "{name}"'


def _of_model(label: str, address: str, health: ModelHealth, quote: bool) -> Problem:
    if health.down:
        what, since = f"{label} {explain.predicate(health)} on {address}", health.since
        reason, fix = explain.reason(health, quote), explain.fix(health)
    else:
        what, since = f"{label} is ejected on {address}", health.evidence.error_at
        reason, fix = "it fails requests that another replica serves", "read this replica's log"
    when = explain.wall_time(since)
    return Problem(what, reason, fix, when, health.name, health.version, address)


def of_required(directory: Directory) -> Iterator[Problem]:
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


def no_model() -> Problem:
    fix = "load one, or check the model repository and Triton's log"
    return Problem("there is no model that you may use", "none is loaded, or loads on demand", fix)


def of_aliases(directory: Directory, aliases: list[dict[str, Any]]) -> Iterator[Problem]:
    for alias in aliases:
        sick = [t for t in alias["targets"] if t["configured_share"] and t["state"] not in SERVING]
        # A target that is hung or has failed is listed by itself, if the tenant may use it.
        if sick := [t for t in sick if t["state"] == State.ABSENT or not t["model"]]:
            name, kind = alias["name"], kind_of(directory.settings, alias["name"])
            how = "has a target that does not serve" if alias["state"] in SERVING else "is down"
            reason = "; ".join(f"{target_label(each)} is {each['state']}" for each in sick)
            fix = f"load or mend that model, or change the {kind}"
            yield Problem(f'{kind} "{name}" {how}', reason, fix)


def of_loads(directory: Directory, models: list[dict[str, Any]]) -> Iterator[Problem]:
    failures = directory.worker.link.board.get(LEDGER).failures
    for name in (each["name"] for each in models if not each["versions"]):
        for address, (backoff, ends_at, reason) in failures.get(name, {}).items():
            yield Problem(
                f'model "{name}" failed to load on {address}',
                reason if directory.tenant.sees_errors else ADMIN_ONLY,
                "mend the model's files or config, and load it again",
                explain.wall_time(ends_at - backoff),
                name,
                replica=address,
            )


def _of_loops(directory: Directory) -> Iterator[Problem]:
    for name, failure in (directory.worker.link.board.get(FAILING_LOOPS) | failing_loops()).items():
        yield Problem(
            f'the gateway\'s background loop "{name}" keeps failing',
            failure.error if directory.tenant.sees_errors else ADMIN_ONLY,
            "read the log; it goes on by itself once the cause has gone",
            explain.wall_time(failure.since),
        )


def target_label(target: dict[str, Any]) -> str:
    if not target["model"]:
        return f"version {target['version']}" if target["version"] else "a target"
    return f'model "{target["model"]}"' + f" version {target['version']}" * bool(target["version"])


def unready(directory: Directory) -> Problem:
    monitor = directory.worker.health
    reason = problem_for(directory.tenant, monitor, monitor.why_not_ready())
    fix = "run `triton-gateway doctor` with the same settings"
    return Problem("the gateway is not ready", reason, fix)
