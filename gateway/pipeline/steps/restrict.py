"""Holds a request to its tenant's rate and rights. Most run only where tenants are set."""

import dataclasses
from typing import NoReturn

from gateway.admission.budget import TINY
from gateway.context import RequestContext
from gateway.errors import GatewayError, InvalidRequest, RateLimited
from gateway.pipeline.services import Services
from gateway.pipeline.steps.resolve import name_if_known
from gateway.tenants.parameters import lower_priority, private_request_id, private_sequence_id
from gateway.tensors.model import Model
from gateway.tensors.tensor import Parameters, Reply, Request


def restrict_arrival(
    services: Services, context: RequestContext, name: str, version: str, body_size: int
) -> RateLimited | None:
    """A small body that names the model is still parsed, so that its refusal is counted there."""
    tenant = context.tenant
    context.claim.tenant = tenant.name
    try:
        if tenant.rate:
            services.rates.take(tenant.name, tenant.rate, bool(context.settings.rates_url))
    except RateLimited as refusal:
        if name or not 0 < body_size <= TINY:
            refuse_over_rate(services, context, name, version, refusal)
        return refusal
    return None


def refuse_over_rate(
    services: Services, context: RequestContext, name: str, version: str, refusal: RateLimited
) -> NoReturn:
    name_if_known(services, context, name, version)
    raise refusal


def restrict_parameters(context: RequestContext, model: Model, request: Request) -> None:
    parameters: Parameters = dict(request.parameters)  # the codec's own may be decoded again
    lower_priority(context.tenant, model, parameters)
    given = parameters.get("sequence_id")
    if isinstance(given, int | str) and not isinstance(given, bool):
        private = parameters["sequence_id"] = private_sequence_id(context.tenant.name, given)
        context.sequence_ids = (given, private) if private != given else None
        if context.sequence_ids and model.short_sequence_ids:
            raise InvalidRequest(
                f'model "{model.name}" reads sequence_id as 32 bits, which is too few to keep '
                "tenants' sequences apart; give its CONTROL_SEQUENCE_CORRID the type TYPE_UINT64"
            )
    request.parameters = parameters


def with_private_id(context: RequestContext, request: Request) -> Request:
    """No caller can then pose as a probe, or stop another tenant's generation."""
    return dataclasses.replace(
        request, id=private_request_id(context.tenant.name, request.id or "")
    )


def restore_in_reply(context: RequestContext, reply: Reply) -> None:
    """Triton repeats a sequence's id, and the caller must get the one that it sent."""
    if context.sequence_ids and reply.parameters.get("sequence_id") == context.sequence_ids[1]:
        reply.parameters["sequence_id"] = context.sequence_ids[0]


def restore_in_error(context: RequestContext, error: GatewayError) -> None:
    if context.sequence_ids:
        given, private = map(str, context.sequence_ids)
        error.message = error.message.replace(private, given)
