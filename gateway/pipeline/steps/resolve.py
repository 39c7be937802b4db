"""Finds the model that a request names, and applies that model's settings."""

from gateway.context import RequestContext
from gateway.pipeline.services import Services
from gateway.tensors.model import Model


async def resolve(services: Services, context: RequestContext, name: str, version: str) -> Model:
    model = services.cluster.known(name, version) or await services.cluster.find(name, version)
    context.model_name, context.version = name, version
    if timeout_ms := context.settings.for_model(name).timeout_ms:
        context.default_timeout(timeout_ms / 1000)
    return model
