"""Finds the model that a request names, through any alias, and applies that model's settings."""

from collections.abc import Iterator
from time import monotonic

from gateway.context import RequestContext
from gateway.errors import GatewayError, NotFound, Unavailable
from gateway.pipeline.codec import Codec
from gateway.pipeline.services import Services
from gateway.routing.aliases import Choice, listed, ranked
from gateway.tensors.model import Model
from gateway.triton.failures import ModelGone, SequenceUnknown, Stopping
from gateway.triton.restrictions import Protocol

_MAX_LOADS = 3  # for one request, whose model may be unloaded as soon as it has come


async def resolve(
    services: Services, context: RequestContext, name: str, version: str
) -> Model | None:
    """None if the model must be loaded. That waits for the body, which may state the deadline."""
    settings, resolver, may_use = context.settings, services.resolver, context.tenant.may_use(name)
    context.asked = name, version
    if name in settings.aliases:
        choice = resolver.choose(settings, _choices(context, None))
    else:
        choice = Choice(name, version)
    if may_use and (model := resolver.known(choice)):
        _adopt(services, context, choice, model)
        return model
    if may_use and await resolver.needs_load(settings, choice):
        _name(context, choice)
        return None
    return await _go_to(services, context, choice)


async def resolve_body(services: Services, context: RequestContext, codec: Codec) -> Model:
    """For a name in the body, a model to load, and a sequence, which stays where it began."""
    name, version = codec.model, codec.version
    if version or not (sequence := _sequence(context, codec)):
        if context.asked != (name, version) and (
            model := await resolve(services, context, name, version)
        ):
            return _follow_sequence(services, context, codec, model)
        return await _go_to(services, context, Choice(context.model_name, context.version), codec)
    context.asked = name, version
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
    resolver, may_use, name = services.resolver, context.tenant.may_use, context.asked[0]
    if not (may_use(name) and (model := resolver.known(choice))):
        if context.settings.loading.on_demand and not resolver.known(Choice(choice.model)):
            context.access.require(Protocol.REPOSITORY)
        if codec and may_use(name) and await resolver.needs_load(context.settings, choice):
            return await _load(services, context, choice, codec)
        visible = context.access.visible(name, may_use, context.settings)
        model = await resolver.find(context.settings, visible, name, choice)
    _adopt(services, context, choice, model)
    return _follow_sequence(services, context, codec, model) if codec else model


async def _load(services: Services, context: RequestContext, choice: Choice, codec: Codec) -> Model:
    resolver, settings = services.resolver, context.settings
    _name(context, choice)
    context.claim.assign(choice.model, context.priority)
    context.leave_position()  # or other models' sequences would wait for this load
    context.enter("load")
    try:
        for _ in range(_MAX_LOADS):
            context.release_model()
            await resolver.on_demand.wait_until_open(choice.model)
            _hold(services, context, choice.model)
            await resolver.on_demand.load(choice.model, settings.limits.max_queued_requests)
            if not resolver.is_cold(settings, choice):
                break
        model = await resolver.find(settings, context.tenant.may_use, context.asked[0], choice)
    except (Unavailable, NotFound) as refusal:
        if other := await another_target(services, context, codec, Unavailable(refusal.message)):
            return other
        raise
    context.enter("decode")
    _adopt(services, context, choice, model)
    return _follow_sequence(services, context, codec, model)


def _name(context: RequestContext, choice: Choice) -> None:
    (context.model_name, context.version), context.model_version = choice, ""
    settings = context.settings
    if settings.models and (
        timeout_ms := settings.for_model(context.asked[0]).timeout_ms
        or settings.for_model(choice.model).timeout_ms
    ):
        context.default_timeout(timeout_ms / 1000)


def _adopt(services: Services, context: RequestContext, choice: Choice, model: Model) -> None:
    _name(context, choice)
    context.model_version = model.version
    if context.settings.tenants or context.settings.loading.on_demand:  # else nothing is unloaded
        _hold(services, context, model.name)


def _hold(services: Services, context: RequestContext, name: str) -> None:
    """Keeps the model loaded until the request ends."""
    use = services.resolver.uses[name]
    use.begin()
    context.release_model()
    context.on_release = use.end


def _follow_sequence(
    services: Services, context: RequestContext, codec: Codec, model: Model
) -> Model:
    if not (model.sequence_slots and (sequence := _sequence(context, codec))):
        return model
    (name, version), ends = context.asked, codec.sequence_end
    if not version:
        expiry = 0 if ends else context.deadline + model.sequence_idle
        services.sequence_targets.record(name, sequence, model, expiry)
    if end_use := context.on_release:

        def keep_open() -> None:
            if context.answered:
                until = 0 if ends else monotonic() + model.sequence_idle
                services.resolver.uses[model.name].keep_for_sequence(sequence, until)
            end_use()

        context.on_release = keep_open
    return model
