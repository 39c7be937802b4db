"""Sends a request, and finds where each retry can go. retry.py says which retries are allowed."""

import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.admission.ejection import Comparison, Ejection
from gateway.admission.entry import Priority
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.errors import GatewayError, InvalidRequest, ModelError, Overloaded, Unavailable
from gateway.routing.attempt import Attempt
from gateway.routing.inflight import InflightAttempts
from gateway.routing.isolation import Isolation, Suspicion
from gateway.routing.retry import Allowance, Outcome, Retry, RetryPolicy
from gateway.routing.same_id import SameId
from gateway.routing.sequences import SequenceRouter
from gateway.routing.stream import new_attempt
from gateway.runtime.state_dir import SharedStateDir
from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton import failures
from gateway.triton.cluster import Cluster
from gateway.triton.restrictions import Protocol

_REASONS = {Retry.TO_COMPARE: "model_error", Retry.ALONE: "shared_batch"}


@dataclass(slots=True)
class _Route:
    """Where a request's next attempt goes, and what the earlier ones have shown."""

    context: RequestContext
    model: Model
    committed: bool
    left: Allowance
    isolation: Isolation | None
    alone: bool = False
    replicas: frozenset[str] | None = None
    tried: frozenset[str] = frozenset()
    models_error: GatewayError | None = None  # it stands, unless the retry gets to run
    comparing: tuple[str, Ejection, Comparison] | None = None  # with the replica that failed it


class Router:
    def __init__(
        self,
        cluster: Cluster,
        admission: AdmissionController,
        inflight: InflightAttempts,
        state_dir: SharedStateDir,
        metrics: Metrics,
    ) -> None:
        # Takes a model's name, and whether Triton said that it is gone. True if it may be back.
        self.load_again: Callable[[Settings, str, bool], Awaitable[bool]] | None = None
        self._cluster = cluster
        self._admission = admission
        self._inflight = inflight
        self._metrics = metrics
        self._sequences = SequenceRouter(cluster, admission, inflight, state_dir)
        self._same_id = SameId(cluster, inflight, state_dir)
        self._retries = RetryPolicy()
        self._isolations = defaultdict[str, Isolation](lambda: Isolation(monotonic))  # by name

    async def send(
        self,
        context: RequestContext,
        model: Model,
        request: Request,
        committed: bool = False,
        isolate: bool = False,
    ) -> Attempt:
        """Gives the attempt that was answered. `committed`: part of the request has run.

        `isolate`: a request that may be bad is kept out of other requests' batches.
        """
        again = context.settings.allows_retry(model.names)
        left = Allowance(again and "sequence_id" not in request.parameters)
        route, suspicion = _Route(context, model, committed, left, None), None
        stateful = model.sequence_slots and model.needs_sequence(request)
        if isolate and again and model.mixes_requests and not (model.decoupled or model.steps):
            route.isolation = self._isolations[model.name]
            suspicion = None if stateful else route.isolation.suspicion(context.peer, request)
            route.alone = suspicion is not None
        if context.in_pieces and model.steps:
            self._keep_to_the_same_steps(route)
        self._retries.deposit()
        while True:
            attempt = None
            try:
                if stateful:
                    return await self._sequences.send(context, route.model, request)
                attempt = new_attempt(context, route.model, request)
                attempt.replicas, attempt.committed = route.replicas, route.committed
                attempt.may_run_twice = left.runs_again
                send = (self._same_id if model.acts_on_ids else self._inflight).send
                if route.alone:
                    attempt.alone, attempt.cost = True, route.model.max_batch
                if suspicion is Suspicion.INPUT:  # it may come faster than it can run alone
                    attempt.priority = Priority.LOW
                elif route.alone and route.isolation:
                    send = functools.partial(_counted, route.isolation, send)
                await send(attempt)
            except GatewayError as error:
                if attempt:
                    self._note_failure(route, attempt, error)
                if not await self._reroute(route, attempt, error):
                    raise
            else:
                self._note_success(route, attempt)
                return attempt

    def _note_failure(self, route: _Route, attempt: Attempt, error: GatewayError) -> None:
        route.left.runs_again &= attempt.may_run_twice
        if route.models_error and isinstance(error, Overloaded | Unavailable | failures.ModelGone):
            raise route.models_error from None
        if route.alone and route.isolation and failures.is_models_answer(error):
            route.isolation.failed_alone(route.context.peer, attempt.request)
        if route.comparing and route.models_error:
            if isinstance(error, ModelError | InvalidRequest):
                route.comparing[1].compared(route.comparing[2], served_elsewhere=False)
        elif isinstance(error, failures.Raised):
            others, route.comparing = self._admission.available(route.model), None
            suspect = others.pop(attempt.address, None)
            if suspect and others and (comparison := suspect.ejection.failed(attempt.granted_at)):
                route.comparing = attempt.address, suspect.ejection, comparison

    def _note_success(self, route: _Route, attempt: Attempt) -> None:
        self._admission.record_success(route.model, attempt.address)
        if route.alone and route.isolation:
            was_victim = route.models_error is not None
            route.isolation.served_alone(route.context.peer, attempt.request, was_victim)
        if route.comparing and route.models_error:
            address, ejection, comparison = route.comparing
            if seconds := ejection.compared(comparison, served_elsewhere=True):
                self._report_ejection(route.model, address, seconds, route.models_error)

    async def _reroute(self, route: _Route, failed: Attempt | None, error: GatewayError) -> bool:
        """`failed` is None for a step of a sequence, which has tried its replicas already."""
        outcome = Outcome.of(error)
        for retry in self._retries.options(outcome, route.left):
            if retry is Retry.AFTER_A_LOAD:
                gone = isinstance(error, failures.ModelGone) or outcome.may_have_run
                possible = await self._after_a_load(route, gone)
            elif failed is None:
                continue
            elif retry is Retry.ELSEWHERE:
                possible = self._elsewhere(route, failed)
            elif retry is Retry.ON_ANOTHER_CONFIG:
                possible = await self._on_another_config(route, failed)
            elif retry is Retry.TO_COMPARE:
                possible = self._to_compare(route, failed)
            else:
                possible = _alone(route)
            if possible:
                self._retries.spend(retry, outcome, route.left)
                route.models_error = error if retry in _REASONS else None
                if outcome.may_have_run:
                    reason = _REASONS.get(retry, "replica_lost")
                    self._metrics.retries(route.model.name, reason).inc()
                return True
        return False

    def _elsewhere(self, route: _Route, failed: Attempt) -> bool:
        if failed.address:
            route.tried, route.committed = route.tried | {failed.address}, True
        # For a request that names no version, the newest may now be another one.
        before = route.model
        newest = self._cluster.known(before.name, route.context.version) or before
        route.model = before.as_version(newest.version)
        route.replicas = frozenset(self._admission.available(route.model).keys() - route.tried)
        return bool(route.replicas and (failed.address or route.model is not failed.model))

    async def _after_a_load(self, route: _Route, gone: bool) -> bool:
        """The model may have been unloaded a moment ago, or its only replica may be lost."""
        context, name = route.context, route.model.name
        may_load = context.settings.loading.on_demand and context.access.allows(Protocol.REPOSITORY)
        if not (may_load and self.load_again):
            return False
        back = await self.load_again(context.settings, name, gone)
        if not (back and (loaded := self._cluster.known(name, context.version))):
            return False
        route.model = route.model.as_version(loaded.version)
        route.replicas, route.tried = None, frozenset()
        if context.in_pieces and route.model.steps:
            self._keep_to_the_same_steps(route)
        return True

    async def _on_another_config(self, route: _Route, refused: Attempt) -> bool:
        """Some replica may take what one refused, as while a new config is rolled out."""
        model, route.tried = refused.model, route.tried | {refused.address}
        if len(holders := self._cluster.holders(model.name, model.version)) > 1:
            await self._cluster.check_config(model.name, route.context.deadline - monotonic())
        held = {each.address: each.model(model.name, model.version) for each in holders}
        signatures = {address: each.signature for address, each in held.items() if each}
        route.replicas = frozenset(
            address
            for address in self._admission.available(model).keys() - route.tried
            if signatures.get(address) == model.signature != signatures.get(refused.address)
        )
        return bool(route.replicas)

    def _to_compare(self, route: _Route, failed: Attempt) -> bool:
        others = self._admission.available(route.model)
        others.pop(failed.address, None)
        if route.context.in_pieces and failed.replicas:
            others = {a: each for a, each in others.items() if a in failed.replicas}
        if not (route.comparing and others):
            return False
        serving = [address for address, other in others.items() if not other.ejection.failing]
        route.replicas, route.committed = frozenset(serving or others), True
        return True

    def _keep_to_the_same_steps(self, route: _Route) -> None:
        """On some replicas, an ensemble may run other versions than its earlier pieces did."""
        model = route.model
        held = {r.address: r.model(model.name, model.version) for r in self._cluster.live()}
        alike = {address: each.steps == model.steps for address, each in held.items() if each}
        if alike and not any(alike.values()):
            raise Unavailable(
                f'a step of model "{model.name}" changed its version during this batch; retry'
            )
        if others := frozenset(address for address, same in alike.items() if not same):
            route.tried, route.replicas = others, frozenset(self._cluster.replicas.keys() - others)

    def _report_ejection(
        self, model: Model, address: str, seconds: float, error: GatewayError
    ) -> None:
        self._metrics.ejections(model.name).inc()
        where = {"model": model.name, "version": model.version, "replica": address}
        text = f"is ejected for {seconds:.0f} s, as it fails what another replica serves"
        why = failures.public_message(error.detail)
        log.warning('model "%s" %s: %s', model.name, text, why, extra=fields(**where))
        events.add("ejection", text, warning=True, **where)  # the error may quote its input


async def _counted(
    isolation: Isolation, send: Callable[[Attempt], Awaitable[None]], attempt: Attempt
) -> None:
    isolation.under_way += 1
    try:
        await send(attempt)
    finally:
        isolation.under_way -= 1


def _alone(route: _Route) -> bool:
    if route.alone or not (route.isolation and route.isolation.take_second_run()):
        return False
    route.alone, route.comparing = True, None
    return True
