"""Runs a request that `from` has answered on `to` as well, and compares the answers.

It begins once the caller's answer is complete, and shares nothing with it that could change. It
bypasses the router, since it is never retried, and its errors must cast no suspicion on a caller.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeVar

from gateway.admission.priority import Priority
from gateway.config.rollout import Compare
from gateway.context import RequestContext
from gateway.context.caller import Caller
from gateway.context.progress import Progress
from gateway.errors import GatewayError, InvalidRequest, ModelError
from gateway.pipeline.codec import Codec
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.pipeline.steps.forward import forward_headers
from gateway.pipeline.steps.restrict import with_private_id
from gateway.pipeline.steps.split import Rows, refuse_if_unsplittable
from gateway.rollouts.limits import why_not_shadowed
from gateway.rollouts.tally import MAX_IDS
from gateway.rollouts.trial import Trial
from gateway.routing.aliases import Choice
from gateway.routing.attempt import Attempt
from gateway.runtime.executor import MAX_LOOP_BYTES, job_owner
from gateway.runtime.supervised import Supervised
from gateway.tensors import batches
from gateway.tensors.compare import Comparison, Rule, compare
from gateway.tensors.model import Model, fits
from gateway.tensors.tensor import PROBE_ID, Reply, Request

T = TypeVar("T")

_BYTES = 1 / 8  # of limits.max_queued_bytes, and beside it
_ASK_AGAIN_AFTER = 1.0  # seconds after a load, which may have found no room
_supervised = Supervised("shadows")


class Answered(NamedTuple):
    model: Model
    codec: Codec
    request: Request
    reply: Reply


def offer_shadow(
    services: Services,
    trial: Trial,
    context: RequestContext,
    downstream: Downstream,
    answered: Answered,
    captured: bool,
) -> None:
    """It never raises, since the caller is yet to get its answer."""
    if monotonic() < trial.rests_until:  # at full load, this must cost next to nothing
        return _drop(services, trial)
    with _supervised:
        settings, trials, (old, codec, request, reply) = context.settings, services.trials, answered
        new = _candidate(services, trial, context, old)
        if codec.sequence_id or why_not_shadowed(trial.rollout, settings, [old, new or old]):
            return
        size = max(request.size, context.claim.size) + 2 * reply.size
        has_room = trials.held_bytes + size <= settings.limits.max_queued_bytes * _BYTES
        is_capped = settings.for_model(trial.rollout.to.model).max_inflight
        is_alone = not trial.allowance.running
        if not (
            new
            and (is_alone or (has_room and not is_capped))
            and trials.may_shadow(trial, old, new)
        ):
            return _drop(services, trial)
        shadow = _Shadow(services, trial, context, answered, new, captured)
        try:
            request = _as_for(new, context, downstream, codec, request)
        except GatewayError as error:
            return shadow.count_failure(error)
        trial.allowance.running += 1
        trials.held_bytes += size
        trials.tasks.start(shadow.run(request, size))


def _candidate(
    services: Services, trial: Trial, context: RequestContext, old: Model
) -> Model | None:
    """None if it cannot run now. One that loads on demand is asked for."""
    resolver, choice = services.resolver, Choice(trial.rollout.to.model, trial.rollout.to.version)
    if model := resolver.known(choice):
        if context.settings.loading.on_demand:  # it is not idle, but leaves before `from` does
            resolver.uses[model.name].touch()
            resolver.uses[old.name].touch()
        return model if services.admission.available(model) else None
    if resolver.is_cold(context.settings, choice):
        trial.rests_until = math.inf
        services.trials.tasks.start(_load(services, trial, old))
    return None


async def _load(services: Services, trial: Trial, old: Model) -> None:
    """`from` counts as busy meanwhile, or it could be evicted to make the room."""
    (use := services.resolver.uses[old.name]).begin()
    try:
        with contextlib.suppress(GatewayError):  # the status page shows `to` as not loaded
            await services.resolver.on_demand.load(trial.rollout.to.model, max_waiting=1)
    finally:
        use.end()
        trial.rests_until = monotonic() + _ASK_AGAIN_AFTER


def _drop(services: Services, trial: Trial) -> None:
    trial.tally.dropped += 1
    services.metrics.rollout_compared.add(trial.name, "dropped")


def _as_for(
    model: Model, context: RequestContext, downstream: Downstream, codec: Codec, request: Request
) -> Request:
    """Raises what a caller of this model would get. Texts are decoded again later."""
    if names := context.settings.forward_headers:
        own = {key: value for key, value in request.parameters.items() if key not in names}
        request = dataclasses.replace(request, parameters=own)
        request = forward_headers(context, downstream, model, request)
    if request.id == PROBE_ID:
        request = with_private_id(context, request)
    if codec.decodes_again:
        return request
    for tensor in request.inputs:
        spec = model.input(tensor.name)
        if tensor.datatype != spec.datatype or not fits(tensor.shape, spec.shape):
            raise InvalidRequest(f"{spec.label} has another datatype or shape")
    model.check_outputs(request.outputs)
    model.check_classification(request.outputs)
    rows = model.check_inputs(request.inputs)
    if 0 < model.max_batch < rows:
        refuse_if_unsplittable(context, model, codec, rows)
    return dataclasses.replace(request, rows=rows)


class _Shadow:
    def __init__(
        self,
        services: Services,
        trial: Trial,
        context: RequestContext,
        answered: Answered,
        model: Model,
        captured: bool,
    ) -> None:
        self._services, self._trial, self._answered, self._model = services, trial, answered, model
        self._settings, self._captured = context.settings, captured
        self._caller = Caller(context.caller.request_id, priority=Priority.LOW)
        self._timeout = context.deadline.timeout
        self._progress = Progress(monotonic())
        # Only here, so that both sides are timed on the same requests.
        trial.tally.old.add_time(context.progress.ran, context.progress.cost)

    async def run(self, request: Request, size: int) -> None:
        """It keeps its place and its bytes for as long as Triton has it. Health finds a hang."""
        job_owner.set(("", Priority.LOW))
        try:
            with _supervised:
                try:
                    codec, reply = await self._infer(request)
                    self._count(await self._in_thread(partial(self._compare, codec, reply)))
                except GatewayError as error:
                    self.count_failure(error)
        finally:
            self._services.trials.held_bytes -= size
            self._trial.allowance.end(self._progress.arrived, monotonic())

    async def _in_thread(self, job: Callable[[], T]) -> T:
        return await self._services.trials.executor.run(MAX_LOOP_BYTES + 1, job)

    async def _infer(self, request: Request) -> tuple[Codec, Reply]:
        model, codec = self._model, self._answered.codec
        if codec.decodes_again:  # `to` may have another tokenizer, prompt or pooling
            codec = copy.copy(codec)
            if preparing := codec.prepare(model):
                await preparing
            decoded = await self._in_thread(partial(codec.decode, model, self._caller.request_id))
            request = dataclasses.replace(decoded, parameters=request.parameters)
        pieces = codec.pieces
        if not pieces and 0 < model.max_batch < request.rows:
            cut = await self._in_thread(partial(batches.cutter, request, model))
            pieces = Rows(model, request.rows, cut)
        if not pieces:
            return codec, await self._send(request)
        start, replies = 0, []
        while start < pieces.rows:
            end = pieces.furthest_end(start)
            made = await self._in_thread(partial(pieces.request, start, end))
            reply = await self._send(
                dataclasses.replace(request, inputs=made.inputs, rows=made.rows)
            )
            replies.append(await self._in_thread(partial(pieces.reduce, start, end, reply)))
            start = end
        return codec, pieces.join(replies)

    async def _send(self, request: Request) -> Reply:
        attempt = Attempt(
            self._settings,
            self._model,
            monotonic() + self._timeout,
            Priority.LOW,
            rows=request.rows,
            size=request.size,
            shadow=True,
            request=request,
            version=self._model.version,
            caller=self._caller,
            progress=self._progress,
            timeout=self._timeout,
        )
        await self._services.trials.dispatcher.send(attempt)
        reply = attempt.answer.result()
        assert reply  # only a stream has none
        return reply

    def _compare(self, codec: Codec, reply: Reply) -> Comparison | None:
        given, old = self._trial.rollout.compare, self._answered
        found = codec.compared(reply)  # which may find that it is unusable
        if not isinstance(given, Compare):
            return None
        rule = Rule(*next(iter(given.model_dump(exclude_none=True).items()), ()))
        return compare(rule, old.codec.compared(old.reply), found, old.model.max_batch > 0)

    def _count(self, comparison: Comparison | None) -> None:
        tally, result = self._trial.tally, "answered"
        self._trial.add_answer(True)
        tally.new.add_time(self._progress.ran, self._progress.cost)
        if comparison:
            tally.compared += 1
            result = "agreed" if comparison.agree else "disagreed"
        if comparison and not comparison.agree:
            tally.disagreed += 1
            tally.difference = comparison.reason
            if self._captured:
                tally.ids = [*tally.ids, self._caller.request_id][-MAX_IDS:]
        self._report(result)

    def count_failure(self, error: GatewayError) -> None:
        self._trial.add_failure(True, error, 0.0)
        if isinstance(error, ModelError | InvalidRequest):
            self._report("failed")
        else:
            _drop(self._services, self._trial)

    def _report(self, result: str) -> None:
        self._services.metrics.rollout_compared.add(self._trial.name, result)
        if result in ("failed", "disagreed"):
            self._services.trials.report_bad_news()
