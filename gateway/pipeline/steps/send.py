"""Hands a request to the router, which waits for a turn, calls Triton and may retry."""

import math
from collections.abc import AsyncGenerator

from gateway.context import RequestContext
from gateway.errors import ModelError
from gateway.pipeline.services import Services
from gateway.routing.attempt import Attempt
from gateway.routing.merge_rules import merge_key
from gateway.routing.stream import StreamCall
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.triton.restrictions import Protocol


def new_attempt(
    services: Services, context: RequestContext, model: Model, request: Request, piece: bool = False
) -> Attempt:
    settings, target = context.settings, context.target
    may_run_twice, why_not_merged = services.plans.of(model, settings)
    forecast = None if piece else context.forecast
    large = forecast and forecast.needs_room and forecast.size < math.inf
    # Triton's trace of a sampled request must be its own.
    merges = not (why_not_merged or piece or large or context.caller.sampled)
    return Attempt(
        settings,
        model,
        context.deadline.at,
        context.priority,
        context.tenant.name,
        request.rows,
        request.size,
        merge_key(request, target.version) if merges else None,
        forecast,
        context.claim,
        piece=piece,
        request=request,
        version=target.version,
        caller=context.caller,
        progress=context.progress,
        timeout=context.deadline.timeout,
        may_run_twice=may_run_twice and "sequence_id" not in request.parameters,
        may_load=settings.loading.on_demand and context.access.allows(Protocol.REPOSITORY),
        asked=target.asked,
        trace_headers=context.trace_headers,
        position=context.position,
    )


async def send(services: Services, attempt: Attempt) -> Reply:
    """For a caller that wants exactly one response."""
    attempt, call = await services.router.send(attempt)
    reply = attempt.answer.result()
    if isinstance(call, StreamCall):
        try:
            reply = None if reply and await call.next() else reply
        finally:
            call.abandon()
    if not reply:
        raise ModelError(
            "generate expects model to produce exactly 1 response; use generate_stream for a "
            "model that gives more or fewer"
        )
    return reply


async def send_streaming(
    services: Services, context: RequestContext, model: Model, request: Request
) -> AsyncGenerator[Reply, None]:
    """For a decoupled model. The deadline limits the wait for each response, not the whole."""
    attempt, call = await services.router.send(new_attempt(services, context, model, request))
    assert isinstance(call, StreamCall)
    try:
        reply = attempt.answer.result()
        while reply:
            context.deadline.suspend()
            yield reply
            context.deadline.renew()
            reply = await call.next()
    finally:
        call.abandon()
