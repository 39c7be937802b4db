"""Decides which replicas a request may go to, and whether it is tried again."""

from collections.abc import Awaitable, Callable
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.errors import InvalidRequest, ModelError, Overloaded, ReplicaLost, Unavailable
from gateway.routing.attempt import Attempt
from gateway.routing.inflight import InflightAttempts
from gateway.routing.retry import RetryBudget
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

_MAX_LOADS = 3  # for one request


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
        self._retries = RetryBudget()

    def send(
        self, context: RequestContext, model: Model, request: Request, committed: bool = False
    ) -> Awaitable[Attempt]:
        """Gives the attempt that was answered. `committed`: part of the request has run."""
        send = self._send_or_load if context.settings.loading.on_demand else self._send
        return send(context, model, request, committed)

    async def _send_or_load(
        self, context: RequestContext, model: Model, request: Request, committed: bool
    ) -> Attempt:
        """The model may have been unloaded a moment ago, or its only replica may be lost."""
        may_retry = len(self._cluster.holders(model.name)) < 2  # or else `_send` retries
        for _ in range(_MAX_LOADS):
            try:
                return await self._send(context, model, request, committed)
            except (Unavailable, failures.ModelGone, ReplicaLost) as error:
                may_have_run = isinstance(error, ReplicaLost | failures.Stopping)
                if may_have_run and not (may_retry and _may_run_twice(context, model, request)):
                    raise
                gone = isinstance(error, failures.ModelGone) or may_have_run
                settings, name = context.settings, model.name
                if not context.access.allows(Protocol.REPOSITORY):
                    raise
                if not (self.load_again and await self.load_again(settings, name, gone)):
                    raise
                if not (loaded := self._cluster.known(name, context.version)):
                    raise
                if may_have_run:
                    if not self._retries.withdraw():
                        raise
                    self._metrics.retries(name, "replica_lost").inc()
                    may_retry = False
                model = model.as_version(loaded.version)
        return await self._send(context, model, request, committed)

    async def _send(
        self, context: RequestContext, model: Model, request: Request, committed: bool
    ) -> Attempt:
        if model.sequence_slots and model.needs_sequence(request):
            return await self._sequences.send(context, model, request)
        may_run_twice = _may_run_twice(context, model, request)
        self._retries.deposit()
        replicas, tried, retried = None, set[str](), False
        if context.in_pieces and model.steps:
            tried = self._with_other_steps(model)
            replicas = frozenset(self._cluster.replicas.keys() - tried) if tried else None
        while True:
            attempt = new_attempt(context, model, request)
            attempt.replicas, attempt.committed = replicas, committed
            attempt.may_run_twice = may_run_twice
            try:
                await (self._same_id if model.acts_on_ids else self._inflight).send(attempt)
            except failures.Raised as error:
                attempt.may_run_twice &= not retried
                return await self._compare(attempt, error)
            except failures.ConfigMismatch:
                tried.add(attempt.address)
                if not (replicas := await self._configured_otherwise(attempt) - tried):
                    raise
            except (Unavailable, failures.ModelGone, ReplicaLost) as error:
                if attempt.address:
                    tried.add(attempt.address)
                    committed = True
                # For a request that names no version, the newest may now be another one.
                newest = self._cluster.known(model.name, context.version) or model
                model = model.as_version(newest.version)
                replicas = frozenset(self._admission.available(model).keys() - tried)
                if not replicas or (not attempt.address and model is attempt.model):
                    raise
                if isinstance(error, ReplicaLost | failures.Stopping):  # it may have run
                    if retried or not (may_run_twice and self._retries.withdraw()):
                        raise
                    self._metrics.retries(model.name, "replica_lost").inc()
                    retried = True
            else:
                self._admission.record_success(model, attempt.address)
                return attempt

    def _with_other_steps(self, model: Model) -> set[str]:
        """The replicas on which this ensemble runs other versions than its earlier pieces did."""
        held = {r.address: r.model(model.name, model.version) for r in self._cluster.live()}
        alike = {address: each.steps == model.steps for address, each in held.items() if each}
        if alike and not any(alike.values()):
            raise Unavailable(
                f'a step of model "{model.name}" changed its version during this batch; retry'
            )
        return {address for address, same in alike.items() if not same}

    async def _configured_otherwise(self, refused: Attempt) -> frozenset[str]:
        """The replicas that may take what one refused, as while a new config is rolled out."""
        name, version = refused.model.name, refused.model.version
        if len(holders := self._cluster.holders(name, version)) > 1:
            await self._cluster.check_config(name, refused.context.deadline - monotonic())
        held = {each.address: each.model(name, version) for each in holders}
        signatures = {address: model.signature for address, model in held.items() if model}
        return frozenset(
            address
            for address in self._admission.available(refused.model)
            if signatures.get(address) == refused.model.signature != signatures.get(refused.address)
        )

    async def _compare(self, failed: Attempt, error: failures.Raised) -> Attempt:
        """Raises the model's error, unless the request is run on another replica and served."""
        model, others = failed.model, self._admission.available(failed.model)
        suspect = others.pop(failed.address, None)
        if failed.context.in_pieces and failed.replicas:
            others = {a: each for a, each in others.items() if a in failed.replicas}
        comparison = suspect and others and suspect.ejection.failed(failed.granted_at)
        if not (suspect and comparison and failed.may_run_twice and self._retries.withdraw()):
            raise error
        self._metrics.retries(model.name, "model_error").inc()
        attempt = new_attempt(failed.context, model, failed.request)
        serving = [address for address, other in others.items() if not other.ejection.failing]
        attempt.replicas, attempt.committed = frozenset(serving or others), True
        try:
            await (self._same_id if model.acts_on_ids else self._inflight).send(attempt)
        except (Overloaded, Unavailable, failures.ModelGone):
            raise error from None  # it has not run again, so there is nothing to compare
        except (ModelError, InvalidRequest):
            suspect.ejection.compared(comparison, served_elsewhere=False)
            raise
        self._admission.record_success(model, attempt.address)
        if seconds := suspect.ejection.compared(comparison, served_elsewhere=True):
            self._metrics.ejections(model.name).inc()
            log.warning(
                'model "%s" is ejected for %.0f s, as it fails what another replica serves: %s',
                *(model.name, seconds, failures.public_message(error.detail)),
                extra=fields(model=model.name, version=model.version, replica=failed.address),
            )
            where = {"model": model.name, "version": model.version, "replica": failed.address}
            text = f"is ejected for {seconds:.0f} s, as it fails what another replica serves"
            events.add("ejection", text, warning=True, **where)  # the error may quote its input
        return attempt


def _may_run_twice(context: RequestContext, model: Model, request: Request) -> bool:
    return context.settings.allows_retry(model.names) and "sequence_id" not in request.parameters
