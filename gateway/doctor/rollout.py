"""The checks of aliases, rollouts and model control. They load and unload nothing."""

from collections.abc import Iterator

from gateway.config.settings import Settings
from gateway.doctor.report import Finding, Result
from gateway.errors import GatewayError, nearest
from gateway.rollouts.limits import sides, why_not_shadowed
from gateway.routing.aliases import by_weight, difference, listed
from gateway.triton import control
from gateway.triton.mirror import MirroredCluster
from gateway.triton.replica import Replica


async def examine_control(replica: Replica, settings: Settings) -> list[Finding]:
    on_demand = settings.loading.on_demand
    if not settings.needs_model_control:
        return []
    try:
        await control.require_control(replica)
    except GatewayError as error:
        # An admin has other uses, so without loading on demand this is no fault.
        found, _, fix = error.message.partition("; ")
        return [Finding("model control", Result.FAILED if on_demand else Result.NOTE, found, fix)]
    return [Finding("model control", Result.PASSED, "on")]


def examine_loading(settings: Settings, loadable: set[str]) -> Iterator[Finding]:
    loading = settings.loading
    kept = [name for name, own in settings.models.items() if own.keep_loaded]
    if not loading.on_demand:
        if loading.max_models or loading.idle_ms or kept:
            found = "max_models, idle_ms and keep_loaded have no effect"
            yield Finding("loading", Result.NOTE, found, "set loading.on_demand: true")
    elif not loadable:
        found, fix = "the repository holds no model", "check Triton's --model-repository"
        yield Finding("loading", Result.FAILED, found, fix)
    elif loading.max_models and loading.max_models <= len(kept) < len(loadable):
        found = f"the {len(kept)} models with keep_loaded leave no room for another"
        yield Finding("loading", Result.FAILED, found, "raise loading.max_models")
    else:
        found = f"{len(loadable)} models can be loaded; only loaded ones are checked"
        yield Finding("loading", Result.PASSED, found)


def examine_aliases(
    settings: Settings, cluster: MirroredCluster, loadable: set[str]
) -> Iterator[Finding]:
    for name in (each for each in settings.aliases if each not in settings.rollouts):
        check, choices = f"alias {name}", by_weight(settings.aliases, name)
        cold = loadable - cluster.names()
        absent = [c for c in choices if not cluster.holders(*c) and c.model not in cold]
        for model, version in absent:
            result = Result.FAILED if absent == choices else Result.NOTE
            yield Finding(check, result, *_not_loaded(cluster, model, version, cold))
        if differs := difference(cluster.peek(listed(settings.aliases, name))):
            fix = "a request may fit only one of them; give them the same inputs and outputs"
            yield Finding(check, Result.NOTE, f"its targets' signatures differ: {differs}", fix)
        elif not absent:
            labels = (f"{model} version {v}" if v else model for model, v in choices)
            yield Finding(check, Result.PASSED, f"leads to {', '.join(labels)}")


def examine_rollouts(
    settings: Settings, cluster: MirroredCluster, loadable: set[str]
) -> Iterator[Finding]:
    """It does not read the store, so either side may be the one that serves."""
    for name, rollout in settings.rollouts.items():
        check, cold = f"rollout {name}", loadable - cluster.names()
        absent = [s for s in sides(rollout) if not cluster.holders(*s) and s[0] not in cold]
        for model, version in absent:
            result = Result.FAILED if len(absent) == 2 else Result.NOTE
            yield Finding(check, result, *_not_loaded(cluster, model, version, cold))
        loaded = cluster.peek(sides(rollout))
        if rollout.shadow and (why := why_not_shadowed(rollout, settings, loaded)):
            found = f"it is not shadowed, as {why}; it is judged on errors and latency"
            yield Finding(check, Result.NOTE, found, "check the new version's answers yourself")
        if differs := difference(loaded):
            fix = "give them the same inputs and outputs, or it may be rolled back for that"
            yield Finding(check, Result.NOTE, f"from and to differ: {differs}", fix)
        elif not absent:
            yield Finding(check, Result.PASSED, f"from {rollout.from_.label} to {rollout.to.label}")


def _not_loaded(
    cluster: MirroredCluster, model: str, version: str, cold: set[str]
) -> tuple[str, str]:
    """What was found, and the fix."""
    if versions := cluster.versions(model):
        found = f'version {version} of "{model}" is not loaded, only {", ".join(versions)}'
        return found, "add version_policy { all {} } to its config.pbtxt, and load it again"
    fix = f"load it, or correct the name; {nearest(model, cluster.names() | cold)}"
    return f'its target "{model}" is not loaded', fix
