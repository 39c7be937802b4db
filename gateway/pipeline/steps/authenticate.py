"""Finds the tenant of the caller's key or token. With neither set, it checks Triton's secret."""

from collections.abc import Awaitable

from gateway.context import RequestContext
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.runtime.executor import job_owner
from gateway.tenants.keys import Login
from gateway.tenants.refusals import UnknownSigner
from gateway.triton.restrictions import Protocol


def prioritise(context: RequestContext) -> None:
    """Once the headers are read."""
    context.priority = max(context.caller.priority, context.tenant.max_priority)
    job_owner.set((context.tenant.name, context.priority))


def authenticate(
    services: Services, context: RequestContext, downstream: Downstream
) -> Awaitable[None] | None:
    """Returns what is left to await, if the provider may have a signing key that is new."""
    try:
        login = services.keys.check(context.settings, context.caller.authorization)
    except UnknownSigner:
        return _with_new_keys(services, context, downstream)
    _admit(services, context, downstream, login)
    return None


async def _with_new_keys(
    services: Services, context: RequestContext, downstream: Downstream
) -> None:
    login = await services.keys.check_with_new_keys(context.settings, context.caller.authorization)
    _admit(services, context, downstream, login)


def _admit(
    services: Services, context: RequestContext, downstream: Downstream, login: Login
) -> None:
    settings = context.settings
    context.tenant, context.subject, _ = login
    if settings.triton_metadata:
        context.access = services.cluster.access(settings, downstream.header_values)
        context.access.require(Protocol.INFERENCE)
