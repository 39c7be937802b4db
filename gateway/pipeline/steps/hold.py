"""Under `scale_to_zero`, holds a request until a Triton has come."""

from functools import partial
from time import monotonic

from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.errors import DeadlineExceeded, GatewayError
from gateway.pipeline.codec import Codec
from gateway.pipeline.services import Services
from gateway.pipeline.steps.offer import offer
from gateway.pipeline.steps.resolve import apply_timeout, resolve_body
from gateway.tensors.model import Model
from gateway.triton.cluster import REFRESH_TIMEOUT
from gateway.triton.failures import ModelGone
from gateway.triton.replica import refresh

_MODELS_COME_WITHIN = 5.0  # after the first Triton; then an unknown name gets its 404


def must_hold(services: Services, context: RequestContext, name: str, version: str) -> bool:
    settings = context.settings
    return context.tenant.may_use(name) and _is_awaited(services, settings, name, version)


async def hold_again(
    services: Services, context: RequestContext, codec: Codec, refusal: GatewayError
) -> Model | None:
    """For one that has not run, as the last Triton has just left. A sequence has gone with it."""
    if isinstance(refusal, ModelGone):
        await refresh(services.cluster.live(), REFRESH_TIMEOUT)
    asked = context.target.asked
    if codec.sequence_id or not await hold(services, context, *asked):
        return None
    codec.model, codec.version = asked
    return await resolve_body(services, context, codec)


async def hold(services: Services, context: RequestContext, name: str, version: str) -> bool:
    """Returns whether it had to wait. Its body is parsed, so its deadline is final."""
    settings = context.settings
    if not must_hold(services, context, name, version):
        return False
    model = services.resolver.usual(settings, name, version).model
    seen = model in services.demand.newest or services.resolver.is_coming(model)
    if seen or name in settings.aliases:  # else the caller may have made it up
        context.target.name = context.target.name or model
    label, context.target.asked = context.target.name, (name, version)
    apply_timeout(context, name, model)
    if not context.offer:
        offer(services, context)
    if context.is_demand:
        services.demand.wake(label, monotonic())
    context.claim.assign(label, context.priority)
    context.progress.enter("load")
    tenant, most = context.tenant.name, settings.limits.max_queued_requests
    is_awaited = partial(_is_awaited, services, settings, name, version)
    try:
        await services.waiting_room.wait(
            (tenant, label), context.priority, most, (name, version), is_awaited
        )
    finally:
        if isinstance(late := context.deadline.interruption, DeadlineExceeded):
            late.message = f"no Triton with this model has come yet, and {late.message}"
    context.target.asked = "", ""  # so that it is resolved among the models that have come
    context.progress.enter("decode")
    return True


def _is_awaited(services: Services, settings: Settings, name: str, version: str) -> bool:
    cluster, resolver = services.cluster, services.resolver
    if cluster.serves_since is None:
        return True
    choice = resolver.usual(settings, name, version)
    is_new = monotonic() < cluster.serves_since + _MODELS_COME_WITHIN
    if model := cluster.known(*choice):
        return is_new and not services.admission.available(model)
    if settings.loading.on_demand:
        return False  # the request loads it
    is_down = any(replica.model(*choice) for replica in cluster.replicas.values())
    return is_new or is_down or resolver.is_coming(choice.model)
