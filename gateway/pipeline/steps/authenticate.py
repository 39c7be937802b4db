"""Checks the caller's key."""

from gateway.context import RequestContext
from gateway.pipeline.services import Services


def authenticate(services: Services, context: RequestContext) -> None:
    services.keys.require(context.settings.auth, context.authorization)
