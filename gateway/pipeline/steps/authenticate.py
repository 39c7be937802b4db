"""Checks the caller's key, and finds its tenant."""

from gateway.context import RequestContext
from gateway.pipeline.services import Services


def authenticate(services: Services, context: RequestContext) -> None:
    context.tenant = services.keys.require(context.settings, context.authorization)
