"""Finds the model that a request names, through any alias, and applies that model's settings."""

from collections.abc import Iterator

from gateway.context import RequestContext
from gateway.errors import GatewayError, Unavailable
from gateway.pipeline.codec import Codec
from gateway.pipeline.services import Services
from gateway.routing.aliases import Choice, listed, ranked
from gateway.tensors.model import Model
from gateway.triton.failures import ModelGone, SequenceUnknown, Stopping


async def resolve(services: Services, context: RequestContext, name: str, version: str) -> Model:
    """For a name in the URL or the headers."""
    context.asked = name, version
    if name in context.settings.aliases:
        choice = services.resolver.choose(context.settings, _choices(context, None))
        return await _go_to(services, context, choice)
    if context.tenant.may_use(name) and (model := services.cluster.known(name, version)):
        _adopt(context, name, version, model.version)
        return model
    return await _go_to(services, context, Choice(name, version))


async def resolve_body(services: Services, context: RequestContext, codec: Codec) -> Model:
    """For a name in the body, and for a step of a sequence, which stays where it began."""
    name, version = context.asked = codec.model, codec.version
    if not (sequence := _sequence(context, codec)) or version:
        return await resolve(services, context, name, version)
    began_on = None if codec.sequence_start else services.sequence_targets.find(name, sequence)
    choice = services.resolver.choose(context.settings, _choices(context, codec))
    if began_on:
        context.tried_targets = None
        usual = services.cluster.known(*choice)
        choice = choice if usual and (usual.name, usual.version) == began_on else began_on
    return await _go_to(services, context, choice, codec)


async def another_target(
    services: Services, context: RequestContext, codec: Codec, refusal: GatewayError
) -> Model | None:
    """Another target of the alias, if nothing has run because this one has gone or is down."""
    settings, tried, (name, version) = context.settings, context.tried_targets, context.asked
    if name not in settings.aliases or tried is None or context.answered:
        return None
    choices = list(_choices(context, codec))
    if isinstance(refusal, SequenceUnknown) and not version:
        choices += listed(settings.aliases, name)  # it may have begun on another gateway
    elif not isinstance(refusal, Unavailable | ModelGone) or isinstance(refusal, Stopping):
        return None
    tried = context.tried_targets = (*tried, (context.model_name, context.version))
    choice = services.resolver.another(settings, choices, tried)
    return await _go_to(services, context, choice, codec) if choice else None


def _sequence(context: RequestContext, codec: Codec | None) -> tuple[str, int | str] | None:
    given = codec.sequence_id if codec else None
    return (context.tenant.name, given) if given and isinstance(given, int | str) else None


def _choices(context: RequestContext, codec: Codec | None) -> Iterator[Choice]:
    """A sequence's id stands in for a missing key, so that other gateways choose the same."""
    sequence = _sequence(context, codec)
    key = context.routing_key or (repr(sequence).encode() if sequence else b"")
    return ranked(context.settings.aliases, *context.asked, key)


async def _go_to(
    services: Services, context: RequestContext, choice: Choice, codec: Codec | None = None
) -> Model:
    resolver, may_use, (name, version) = services.resolver, context.tenant.may_use, context.asked
    model = (may_use(name) and resolver.known(choice)) or await resolver.find(
        context.settings, may_use, name, choice
    )
    _adopt(context, *choice, model.version)
    if codec and model.sequence_slots and not version and (sequence := _sequence(context, codec)):
        expiry = 0 if codec.sequence_end else context.deadline + model.sequence_idle
        services.sequence_targets.record(name, sequence, model, expiry)
    return model


def _adopt(context: RequestContext, name: str, version: str, found: str) -> None:
    context.model_name, context.version, context.model_version = name, version, found
    settings = context.settings
    if settings.models and (
        timeout_ms := settings.for_model(context.asked[0]).timeout_ms
        or settings.for_model(name).timeout_ms
    ):
        context.default_timeout(timeout_ms / 1000)
