"""Holds a request to its tenant's rate and rights. These steps run only where tenants are set."""

from gateway.context import RequestContext
from gateway.errors import GatewayError
from gateway.pipeline.services import Services
from gateway.tenants.parameters import lower_priority, private_sequence_id
from gateway.tensors.model import Model
from gateway.tensors.tensor import Parameters, Reply, Request


def restrict_arrival(services: Services, context: RequestContext) -> None:
    tenant = context.tenant
    context.priority = max(context.priority, tenant.max_priority)
    context.claim.tenant = tenant.name
    if tenant.rate:
        services.rates.take(tenant.name, tenant.rate, bool(context.settings.rate_limit_store))


def restrict_parameters(context: RequestContext, model: Model, request: Request) -> None:
    parameters: Parameters = dict(request.parameters)  # the codec's own may be decoded again
    lower_priority(context.tenant, model, parameters)
    given = parameters.get("sequence_id")
    if isinstance(given, int | str) and not isinstance(given, bool):
        private = parameters["sequence_id"] = private_sequence_id(context.tenant.name, given)
        context.sequence_ids = (given, private) if private != given else None
    request.parameters = parameters


def restore_in_reply(context: RequestContext, reply: Reply) -> None:
    """Triton repeats a sequence's id, and the caller must get the one that it sent."""
    if context.sequence_ids and reply.parameters.get("sequence_id") == context.sequence_ids[1]:
        reply.parameters["sequence_id"] = context.sequence_ids[0]


def restore_in_error(context: RequestContext, error: GatewayError) -> None:
    if context.sequence_ids:
        given, private = map(str, context.sequence_ids)
        error.message = error.message.replace(private, given)
