"""Finds the model that a request names, and applies that model's settings."""

from gateway.context import RequestContext
from gateway.pipeline.services import Services
from gateway.tensors.model import Model


async def resolve(services: Services, context: RequestContext, name: str, version: str) -> Model:
    cluster, may_use = services.cluster, context.tenant.may_use
    model = (may_use(name) and cluster.known(name, version)) or await cluster.find(
        name, version, may_use
    )
    context.model_name, context.version = name, version
    if timeout_ms := context.settings.for_model(name).timeout_ms:
        context.default_timeout(timeout_ms / 1000)
    return model
