"""Checks the caller's key, and finds its tenant. With no keys, it checks Triton's secret."""

from gateway.context import RequestContext
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.triton.restrictions import Protocol


def authenticate(services: Services, context: RequestContext, downstream: Downstream) -> None:
    settings = context.settings
    context.tenant = services.keys.require(settings, context.authorization)
    if settings.triton_metadata:
        context.access = services.cluster.access(settings, downstream.header_values)
        context.access.require(Protocol.INFERENCE)
