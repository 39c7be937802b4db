"""Lets a request share a call to Triton with others that wait beside it."""

from collections.abc import Awaitable

from gateway.context import RequestContext
from gateway.merging.rules import merge_key
from gateway.pipeline.services import Services
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request


def send_merged(
    services: Services, context: RequestContext, model: Model, request: Request
) -> Awaitable[Reply | None] | None:
    """None, at once or after the wait, if the request must be sent by itself."""
    merger = services.merging.merger(model, context.settings)
    if merger and (key := merge_key(context, request)):
        return merger.send(context, model, request, key)
    return None
