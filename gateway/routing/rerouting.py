"""Makes the attempt for each kind of retry, if there is anywhere for it to go."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.admission.ejection import Comparison, Ejection
from gateway.config.settings import Settings
from gateway.errors import GatewayError, Unavailable
from gateway.routing.attempt import Attempt
from gateway.routing.retry import Allowance, MergedCallFailed, Outcome, Retry
from gateway.tensors import merged
from gateway.triton import failures
from gateway.triton.mirror import MirroredCluster

_MAX_FILLED_BYTES = 4 * 2**20


@dataclass(slots=True)
class Route:
    """What a request's failed attempts have shown."""

    left: Allowance
    tried: frozenset[str] = frozenset()  # or else unfit
    was_alone: bool = False
    last: Retry | None = None
    stands: GatewayError | None = None  # the model's error, unless the retry gets to run
    comparing: tuple[str, Ejection, Comparison, GatewayError] | None = None  # with the suspect
    second_run: Callable[[], bool] = lambda: False  # takes one, if it is worth the model's time
    was_victim: bool = False  # if it succeeds now


def alone(attempt: Attempt) -> Attempt:
    """A merged model's request also fills its batch, so that no other worker's can join it."""
    if attempt.merge_key is None:
        return replace(attempt, alone=True)
    model, request = attempt.model, attempt.request
    fits = request.size * model.max_batch <= _MAX_FILLED_BYTES * request.rows
    fills = fits and model.mixes_requests and not attempt.needs_room
    filling = merged.filling(request, model.max_batch) if fills else ()
    return replace(attempt, alone=True, merge_key=object(), filling=filling)


class Rerouting:
    def __init__(self, cluster: MirroredCluster, admission: AdmissionController) -> None:
        # Takes a model's name, and whether Triton said that it is gone. True if it may be back.
        self.load_again: Callable[[Settings, str, bool], Awaitable[bool]] | None = None
        self._cluster = cluster
        self._admission = admission

    async def attempt(
        self, retry: Retry, route: Route, failed: Attempt, error: GatewayError
    ) -> Attempt | None:
        match retry:
            case Retry.ELSEWHERE:
                return self._elsewhere(route, failed)
            case Retry.AFTER_A_LOAD:
                gone = isinstance(error, failures.ModelGone) or Outcome.of(error).may_have_run
                return await self._after_a_load(route, failed, gone)
            case Retry.ON_ANOTHER_CONFIG:
                return await self._on_another_config(route, failed)
            case Retry.TO_COMPARE if route.comparing:
                return self._to_compare(failed)
            case Retry.IN_HALVES if isinstance(error, MergedCallFailed):
                half, route.was_alone = error.half, not error.half
                return replace(failed, alone=True, merge_key=half) if half else alone(failed)
            case Retry.ALONE if not route.was_alone and route.second_run():
                route.was_alone = True
                return alone(failed)
            case Retry.AS_SENT:
                return replace(failed, merge_key=object(), filling=())
        return None

    def _elsewhere(self, route: Route, failed: Attempt) -> Attempt | None:
        if failed.address:
            route.tried |= {failed.address}
        # For a request that names no version, the newest may now be another one.
        newest = self._cluster.known(failed.model.name, failed.version) or failed.model
        model = failed.model.as_version(newest.version)
        replicas = frozenset(self._admission.available(model).keys() - route.tried)
        if not (replicas and (failed.address or model is not failed.model)):
            return None
        committed = failed.committed or bool(failed.address)
        return replace(failed, model=model, replicas=replicas, committed=committed)

    async def _after_a_load(self, route: Route, failed: Attempt, gone: bool) -> Attempt | None:
        """The model may have been unloaded a moment ago, or its only replica may be lost."""
        name = failed.model.name
        if not (failed.may_load and self.load_again):
            return None
        back = await self.load_again(failed.settings, name, gone)
        if not (back and (loaded := self._cluster.known(name, failed.version))):
            return None
        attempt = replace(failed, model=failed.model.as_version(loaded.version), replicas=None)
        route.tried = self.keep_to_the_same_steps(attempt)
        return attempt

    async def _on_another_config(self, route: Route, refused: Attempt) -> Attempt | None:
        """Some replica may take what one refused, as while a new config is rolled out."""
        model, route.tried = refused.model, route.tried | {refused.address}
        if len(holders := self._cluster.holders(model.name, model.version)) > 1:
            await self._cluster.check_config(model.name, refused.deadline - monotonic())
        held = {each.address: each.model(model.name, model.version) for each in holders}
        signatures = {address: each.signature for address, each in held.items() if each}
        replicas = frozenset(
            address
            for address in self._admission.available(model).keys() - route.tried
            if signatures.get(address) == model.signature != signatures.get(refused.address)
        )
        return replace(refused, replicas=replicas) if replicas else None

    def _to_compare(self, failed: Attempt) -> Attempt | None:
        others = self._admission.available(failed.model)
        others.pop(failed.address, None)
        if failed.piece and failed.replicas:
            others = {a: each for a, each in others.items() if a in failed.replicas}
        serving = [address for address, other in others.items() if not other.ejection.failing]
        return (
            replace(failed, replicas=frozenset(serving or others), committed=True)
            if others
            else None
        )

    def keep_to_the_same_steps(self, attempt: Attempt) -> frozenset[str]:
        """Bars and returns the replicas where an ensemble's piece would run other versions."""
        if not (attempt.piece and (model := attempt.model).steps):
            return frozenset()
        held = {r.address: r.model(model.name, model.version) for r in self._cluster.live()}
        alike = {address: each.steps == model.steps for address, each in held.items() if each}
        if alike and not any(alike.values()):
            raise Unavailable(
                f'a step of model "{model.name}" changed its version during this batch; retry'
            )
        if others := frozenset(address for address, same in alike.items() if not same):
            attempt.replicas = frozenset(self._cluster.replicas.keys() - others)
        return others
