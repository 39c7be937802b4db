"""Hands a request to the router, which waits for a turn, calls Triton and may retry."""

from collections.abc import AsyncGenerator

from gateway.context import RequestContext
from gateway.errors import ModelError
from gateway.pipeline.services import Services
from gateway.routing.stream import StreamAttempt
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request


async def send(
    services: Services,
    context: RequestContext,
    model: Model,
    request: Request,
    committed: bool = False,
) -> Reply:
    """For a caller that wants exactly one response. `committed`: part of the request has run."""
    attempt = await services.router.send(context, model, request, committed, isolate=True)
    try:
        reply = attempt.first.result()
        if reply and not (isinstance(attempt, StreamAttempt) and await attempt.next()):
            return reply
    finally:
        attempt.abandon()
    raise ModelError(
        "generate expects model to produce exactly 1 response; use generate_stream for a "
        "model that gives more or fewer"
    )


async def send_streaming(
    services: Services, context: RequestContext, model: Model, request: Request
) -> AsyncGenerator[Reply, None]:
    """For a decoupled model. The deadline limits the wait for each response, not the whole."""
    attempt = await services.router.send(context, model, request)
    assert isinstance(attempt, StreamAttempt)
    try:
        reply = attempt.first.result()
        while reply:
            context.suspend_deadline()
            yield reply
            context.renew_deadline()
            reply = await attempt.next()
    finally:
        attempt.abandon()
