"""Counts a request as demand, once, however often it is tried and however it ends."""

from time import monotonic

from gateway.context import RequestContext
from gateway.demand.offers import UNREAD
from gateway.errors import (
    DeadlineExceeded,
    Forbidden,
    GatewayError,
    HungUp,
    InvalidRequest,
    NotFound,
    Overloaded,
    TooLarge,
    Unavailable,
)
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.tensors.model import model_key

_CALLERS_FAULT = InvalidRequest, NotFound, Forbidden, TooLarge


def offer(services: Services, context: RequestContext, rows: int = UNREAD) -> None:
    """Once it is decoded, and before that if it must wait for its model."""
    if not (context.is_demand and context.target.name):
        return
    offers, target = services.demand.offers, (context.target.name, context.target.found_version)
    if context.offer:
        offers.amend(context.offer, target, rows)
    else:
        context.offer = offers.begin(target, context.body_size, rows, _came(context))


def end_offer(
    services: Services, context: RequestContext, downstream: Downstream, error: GatewayError | None
) -> None:
    offers = services.demand.offers
    is_bad = isinstance(error, _CALLERS_FAULT) and not context.progress.answered
    if context.offer:
        offers.end(context.offer, counts=not is_bad)
    if not (error and context.is_demand):
        return
    name, version = context.target.name, context.target.found_version
    if version and isinstance(error, Overloaded):
        services.demand.refused(model_key(name, version), monotonic())
    if not context.offer and _lacked_a_replica(context, error):
        size = context.body_size or downstream.body_size()
        offers.end(offers.begin((name, version), size, UNREAD, _came(context)))
    elif is_bad and version and context.body_size:
        offers.note_malformed(name, context.body_size)


def _came(context: RequestContext) -> float:
    """When its body had come. Those that were held would otherwise count as one burst."""
    return context.progress.stages[:2][-1][1]


def _lacked_a_replica(context: RequestContext, error: GatewayError) -> bool:
    """For one that was never decoded. A body that has not come whole is no request yet."""
    if isinstance(error, DeadlineExceeded | HungUp):
        return bool(context.target.name) and len(context.progress.stages) > 1
    return isinstance(error, Overloaded) or (
        isinstance(error, Unavailable) and bool(context.target.name)
    )
