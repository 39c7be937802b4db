"""Sends a request, and makes the retries that retry.py allows."""

import asyncio
from time import monotonic

from gateway.admission.controller import AdmissionController
from gateway.admission.priority import Priority
from gateway.errors import GatewayError, InvalidRequest, ModelError, Overloaded, Unavailable
from gateway.routing.attempt import Attempt
from gateway.routing.call import Call
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.isolation import Isolation, Suspicion
from gateway.routing.rerouting import Rerouting, Route, alone
from gateway.routing.retry import Allowance, MergedCallFailed, Outcome, Retry, RetryPolicy
from gateway.routing.same_id import SameId
from gateway.routing.sequences import SequenceRouter
from gateway.runtime.shared_numbers import SharedNumbers
from gateway.telemetry.events import events
from gateway.telemetry.logs import fields, log
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model
from gateway.triton import failures
from gateway.triton.mirror import MirroredCluster

_REASONS = {
    Retry.TO_COMPARE: "model_error",
    Retry.ALONE: "shared_batch",
    Retry.IN_HALVES: "merged_call",
    Retry.ELSEWHERE: "replica_lost",
    Retry.AFTER_A_LOAD: "replica_lost",
}


class Router:
    def __init__(
        self,
        cluster: MirroredCluster,
        admission: AdmissionController,
        dispatcher: Dispatcher,
        numbers: SharedNumbers,
        metrics: Metrics,
    ) -> None:
        self.policy = RetryPolicy()
        self.rerouting = Rerouting(cluster, admission)
        self._admission = admission
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._sequences = SequenceRouter(cluster, admission, dispatcher, numbers)
        self._same_id = SameId(cluster, dispatcher, numbers)
        self._isolations: dict[str, Isolation] = {}  # by name, from a model's first failure

    async def send(self, attempt: Attempt) -> tuple[Attempt, Call]:
        """Gives the attempt that was answered, and its call."""
        self.policy.deposit()
        route: Route | None
        model, route, known_bad = attempt.model, None, False
        if model.sequence_slots and model.needs_sequence(attempt.request):
            return await self._send_step(attempt)
        if isolation := self._isolations.get(model.name):
            suspicion = isolation.suspicion(attempt.caller.peer, attempt.request, monotonic())
            if suspicion and _can_run_alone(attempt):
                attempt, known_bad = alone(attempt), suspicion is Suspicion.INPUT
                if known_bad:  # it may come faster than it can run alone
                    attempt.priority = Priority.LOW
        unfit = self.rerouting.keep_to_the_same_steps(attempt) if attempt.piece else frozenset()
        sender = self._same_id if model.acts_on_ids else self._dispatcher
        while True:
            counted = isolation if attempt.alone and not known_bad else None
            if counted:
                counted.under_way += 1
            try:
                call = await sender.send(attempt)
            except GatewayError as error:
                error.__traceback__ = None  # or a cycle would keep the tensors
                merged = attempt.merge_key is not None
                route = route or Route(Allowance(True, merged), unfit, attempt.alone)
                attempt = await self._retry(route, attempt, error)
                isolation = self._isolations.get(model.name)
            else:
                self._note_success(route, attempt)
                return attempt, call
            finally:
                if counted:
                    counted.under_way -= 1

    async def _send_step(self, step: Attempt) -> tuple[Attempt, Call]:
        """It has tried its replicas by itself, and never runs twice."""
        route = Route(Allowance())
        while True:
            try:
                call = await self._sequences.send(step)
            except GatewayError as error:
                step = await self._next_attempt(route, step, error, only=Retry.AFTER_A_LOAD)
            else:
                return call.lead, call

    async def _retry(self, route: Route, failed: Attempt, error: GatewayError) -> Attempt:
        if route.stands and isinstance(error, Overloaded | Unavailable | failures.ModelGone):
            raise route.stands from None
        cause = error.cause if isinstance(error, MergedCallFailed) else error
        self._compare(route, failed, cause)
        if not (failures.is_models_answer(cause) and _can_run_alone(failed)):
            return await self._next_attempt(route, failed, error)
        now, merged = monotonic(), route.left.merged
        isolation = self._isolations.setdefault(failed.model.name, Isolation(now))
        route.second_run = lambda: merged or isolation.take_second_run(monotonic())
        if merged:
            share = error.share if isinstance(error, MergedCallFailed) else float(failed.alone)
            isolation.charge(share * (now - failed.queued_at), now)  # its victims wait that long
        try:
            return await self._next_attempt(route, failed, error)
        except GatewayError:
            if failed.alone or not error.shared:
                isolation.failed_alone(failed.caller.peer, failed.request, now)
            if merged and failed.alone:
                await asyncio.sleep(isolation.pause(failed.deadline, now))
            raise

    async def _next_attempt(
        self, route: Route, failed: Attempt, error: GatewayError, only: Retry | None = None
    ) -> Attempt:
        """Raises the error if there is none."""
        outcome = Outcome.of(error)
        route.left.runs_again &= failed.may_run_twice
        for retry in self.policy.options(outcome, route.left):
            if only in (None, retry) and (
                attempt := await self.rerouting.attempt(retry, route, failed, error)
            ):
                self.policy.spend(retry, outcome, route.left)
                attempt.may_run_twice, route.last = route.left.runs_again, retry
                own = retry in (Retry.TO_COMPARE, Retry.ALONE)
                route.stands = error if own else None
                route.was_victim |= retry in (Retry.ALONE, Retry.IN_HALVES)
                again = retry is Retry.IN_HALVES and failed.alone  # a search counts once
                if outcome.may_have_run and retry in _REASONS and not again:
                    self._metrics.retries.add(failed.model.name, _REASONS[retry])
                return attempt
        raise error

    def _compare(self, route: Route, failed: Attempt, error: GatewayError) -> None:
        """Ends a comparison of replicas, or finds that one is due."""
        comparing, route.comparing, now = route.comparing, None, monotonic()
        if comparing and route.last is Retry.TO_COMPARE:
            if isinstance(error, ModelError | InvalidRequest):
                comparing[1].compared(comparing[2], False, now)
        elif isinstance(error, failures.Raised):
            others = self._admission.available(failed.model)
            suspect = others.pop(failed.address, None)
            if suspect and others and (due := suspect.ejection.failed(failed.granted_at, now)):
                route.comparing = failed.address, suspect.ejection, due, error

    def _note_success(self, route: Route | None, attempt: Attempt) -> None:
        if isolation := self._isolations.get(attempt.model.name):
            now = monotonic()
            isolation.served(now - attempt.granted_at, now)
            if attempt.alone:
                was_victim = bool(route and route.was_victim)
                isolation.served_alone(attempt.caller.peer, attempt.request, was_victim, now)
        if route and route.comparing and route.last is Retry.TO_COMPARE:
            address, ejection, comparison, error = route.comparing
            if seconds := ejection.compared(comparison, True, monotonic()):
                self._report_ejection(attempt.model, address, seconds, error)

    def _report_ejection(
        self, model: Model, address: str, seconds: float, error: GatewayError
    ) -> None:
        self._metrics.ejections.add(model.name)
        self._dispatcher.stirred.add((address, model.key))
        where = {"model": model.name, "version": model.version, "replica": address}
        text = f"is ejected for {seconds:.0f} s, as it fails what another replica serves"
        why = failures.public_message(error.detail)
        log.warning('model "%s" %s: %s', model.name, text, why, extra=fields(**where))
        events.add("ejection", text, warning=True, **where)  # the error may quote its input


def _can_run_alone(attempt: Attempt) -> bool:
    """Whether it could otherwise meet others in a batch or a call."""
    model = attempt.model
    mixes = model.mixes_requests and not model.decoupled
    return attempt.merge_key is not None or (mixes and (attempt.may_run_twice or attempt.alone))
