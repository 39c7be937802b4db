"""Checks the caller's key, and finds its tenant. With no keys, it checks Triton's secret."""

from gateway.context import RequestContext
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.runtime.executor import job_owner
from gateway.triton.restrictions import Protocol


def prioritise(context: RequestContext) -> None:
    """Once the headers are read."""
    context.priority = max(context.caller.priority, context.tenant.max_priority)
    job_owner.set((context.tenant.name, context.priority))


def authenticate(services: Services, context: RequestContext, downstream: Downstream) -> None:
    settings = context.settings
    context.tenant = services.keys.require(settings, context.caller.authorization)
    if settings.triton_metadata:
        context.access = services.cluster.access(settings, downstream.header_values)
        context.access.require(Protocol.INFERENCE)
