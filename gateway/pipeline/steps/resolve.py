"""Finds the model that a request names, through any alias, and applies that model's settings."""

from collections.abc import Iterator
from time import monotonic

from gateway.context import RequestContext
from gateway.errors import GatewayError, NotFound, Unavailable
from gateway.loading.resolver import Fitness
from gateway.pipeline.codec import Codec
from gateway.pipeline.services import Services
from gateway.pipeline.steps.offer import offer
from gateway.pipeline.steps.order import leave_position, wait_for_earlier_bodies
from gateway.routing.aliases import Choice, listed, ranked
from gateway.tensors.model import Model
from gateway.triton.failures import ModelGone, SequenceLost, SequenceUnknown
from gateway.triton.replica import refresh
from gateway.triton.restrictions import Protocol

_MAX_LOADS = 3  # for one request, whose model may be unloaded as soon as it has come
_POLL_TIMEOUT = 1.0


async def resolve(
    services: Services, context: RequestContext, name: str, version: str
) -> Model | None:
    """None if the model must be loaded. That waits for the body, which may state the deadline."""
    settings, resolver, may_use = context.settings, services.resolver, context.tenant.may_use(name)
    context.target.asked = name, version
    if name in settings.aliases:
        choice = resolver.first(settings, name, version, context.caller.routing_key)
    else:
        choice = Choice(name, version)
    if may_use and (model := resolver.known(choice)):
        _adopt(services, context, choice, model)
        return model
    if may_use and await resolver.needs_load(settings, choice):
        _name(context, choice)
        return None
    return await _go_to(services, context, choice)


def name_if_known(services: Services, context: RequestContext, name: str, version: str) -> None:
    """For a request that is refused before it is resolved, so that it is counted for its model."""
    known = name in context.settings.aliases or services.cluster.known(name)
    if known and context.tenant.may_use(name):
        context.target.name = name
        if name not in context.settings.aliases and (
            model := services.cluster.known(name, version)
        ):
            context.target.found_version = model.version


def keep_version(context: RequestContext, model: Model) -> None:
    """For a request of several calls, for each of which Triton would pick its newest."""
    context.target.version = model.version


async def resolve_body(services: Services, context: RequestContext, codec: Codec) -> Model:
    """For a name in the body, a model to load, and a sequence, which stays where it began."""
    name, version = codec.model, codec.version
    if version or not _sequence(context, codec):
        if context.target.asked != (name, version) and (
            model := await resolve(services, context, name, version)
        ):
            return _follow_sequence(services, context, codec, model)
        return await _go_to(
            services, context, Choice(context.target.name, context.target.version), codec
        )
    context.target.asked = name, version
    if _began_on(services, context, codec):
        await wait_for_earlier_bodies(services, context, codec)  # one of them may begin it anew
    if began_on := _began_on(services, context, codec):
        return await _go_on(services, context, began_on, codec)
    choice = services.resolver.choose(context.settings, _choices(context, codec))
    return await _go_to(services, context, choice, codec)


async def another_target(
    services: Services, context: RequestContext, codec: Codec, refusal: GatewayError
) -> Model | None:
    """Another target or version, if the gateway chose this one. Nothing may have run on it."""
    (name, version), missed = (
        context.target.asked,
        isinstance(refusal, SequenceUnknown | SequenceLost),
    )
    chosen = name in context.settings.aliases or context.target.version != version
    if not chosen or (missed and version):
        return None
    context.target.tried += ((context.target.name, context.target.version),)
    if began_on := _began_on(services, context, codec):
        if began_on not in context.target.tried or not services.cluster.known(*began_on):
            return await _go_on(services, context, began_on, codec)
        if isinstance(refusal, ModelGone):
            raise _gone(began_on)
        return None
    choice = _untried(services, context, codec)
    if not choice and (missed or isinstance(refusal, ModelGone)):
        await refresh(services.cluster.live(), _POLL_TIMEOUT)  # a version may just have come
        choice = _untried(services, context, codec)
    return await _go_to(services, context, choice, codec) if choice else None


def _untried(services: Services, context: RequestContext, codec: Codec) -> Choice | None:
    cluster, name, tried = services.cluster, context.target.asked[0], context.target.tried
    choices = list(_choices(context, codec))
    if _continues(context, codec):  # it may have begun on another gateway, on any version
        names = dict.fromkeys(each.model for each in listed(context.settings.aliases, name))
        loaded = cluster.peek((n, v) for n in names for v in reversed(cluster.versions(n)))
        choices += [Choice(each.name, each.version) for each in loaded if each.sequence_slots]
    choices = [
        c for c in choices if not any((m.name, m.version) in tried for m in cluster.peek([c]))
    ]
    return services.resolver.another(context.settings, choices, tried)


def _continues(context: RequestContext, codec: Codec) -> bool:
    """Whether it is a later step of a sequence, and leaves the version to the gateway."""
    return bool(_sequence(context, codec)) and not (codec.sequence_start or context.target.asked[1])


def _began_on(services: Services, context: RequestContext, codec: Codec) -> Choice | None:
    if not _continues(context, codec):
        return None
    return services.sequence_targets.find(context.target.asked[0], _sequence(context, codec))


async def _go_on(
    services: Services, context: RequestContext, began_on: Choice, codec: Codec
) -> Model:
    """It loads nothing, since a model that is loaded anew holds no sequence."""
    resolver, settings, name = services.resolver, context.settings, context.target.asked[0]
    try:
        model = await resolver.find(settings, context.tenant.may_use, name, began_on)
    except (NotFound, Unavailable):
        may_begin_again = (
            resolver.fitness(settings, resolver.usual(settings, name)) < Fitness.ABSENT
        )
        if may_begin_again and context.tenant.may_use(name):
            raise _gone(began_on) from None
        raise
    _adopt(services, context, began_on, model)
    return _follow_sequence(services, context, codec, model)


def _gone(began_on: Choice) -> SequenceLost:
    return SequenceLost(
        f'this sequence began on version {began_on.version} of model "{began_on.model}", which '
        "has been unloaded, or lost with its replica"
    )


def _sequence(context: RequestContext, codec: Codec | None) -> tuple[str, int | str] | None:
    given = codec.sequence_id if codec else None
    return (context.tenant.name, given) if given and isinstance(given, int | str) else None


def _choices(context: RequestContext, codec: Codec | None) -> Iterator[Choice]:
    """A sequence's id stands in for a missing key, so that other gateways choose the same."""
    sequence = _sequence(context, codec)
    key = context.caller.routing_key or (repr(sequence).encode() if sequence else b"")
    return ranked(context.settings.aliases, *context.target.asked, key)


async def _go_to(
    services: Services, context: RequestContext, choice: Choice, codec: Codec | None = None
) -> Model:
    resolver, may_use, name = services.resolver, context.tenant.may_use, context.target.asked[0]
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
    offer(services, context)
    context.claim.assign(choice.model, context.priority)
    leave_position(context)  # or other models' sequences would wait for this load
    context.progress.enter("load")
    try:
        for _ in range(_MAX_LOADS):
            context.target.release()
            await resolver.on_demand.wait_until_open(choice.model)
            _hold(services, context, choice.model)
            await resolver.on_demand.load(choice.model, settings.limits.max_queued_requests)
            if not resolver.is_cold(settings, choice):
                break
        model = await resolver.find(
            settings, context.tenant.may_use, context.target.asked[0], choice
        )
    except (Unavailable, NotFound) as refusal:
        if other := await another_target(services, context, codec, Unavailable(refusal.message)):
            return other
        raise
    context.progress.enter("decode")
    _adopt(services, context, choice, model)
    return _follow_sequence(services, context, codec, model)


def _name(context: RequestContext, choice: Choice) -> None:
    (context.target.name, context.target.version), context.target.found_version = choice, ""
    apply_timeout(context, context.target.asked[0], choice.model)


def apply_timeout(context: RequestContext, asked: str, model: str) -> None:
    settings = context.settings
    if settings.models and (
        timeout_ms := settings.for_model(asked).timeout_ms or settings.for_model(model).timeout_ms
    ):
        context.deadline.default_to(timeout_ms / 1000)


def _adopt(services: Services, context: RequestContext, choice: Choice, model: Model) -> None:
    _name(context, choice)
    context.target.found_version = model.version
    if context.settings.tenants or context.settings.loading.on_demand:  # else nothing is unloaded
        _hold(services, context, model.name)


def _hold(services: Services, context: RequestContext, name: str) -> None:
    """Keeps the model loaded until the request ends."""
    use = services.resolver.uses[name]
    use.begin()
    context.target.release()
    context.target.on_release = use.end


def _follow_sequence(
    services: Services, context: RequestContext, codec: Codec, model: Model
) -> Model:
    if not (model.sequence_slots and (sequence := _sequence(context, codec))):
        return model
    context.target.version = model.version  # or Triton would pick its newest, which may change
    targets, (name, version) = services.sequence_targets, context.target.asked
    target, before = Choice(model.name, model.version), targets.find(name, sequence)
    starts, ends = codec.sequence_start, codec.sequence_end
    if version and before and before != target:
        # To Triton this is another sequence. A step that names no version would be the newest's.
        newest = services.cluster.peek([(before.model, "")])
        if not starts or any(each.version == before.version for each in newest):
            return model
    if starts:  # the next step need not wait for its answer
        targets.record(
            name,
            sequence,
            target,
            context.deadline.at + model.sequence_idle,
            context.progress.arrived,
        )
    end_use = context.target.on_release

    def note_outcome() -> None:
        until, moved = (
            monotonic() + model.sequence_idle,
            (context.target.name, context.target.version) != target,
        )
        if not moved and (
            context.progress.answered or (context.progress.sent and (starts or before))
        ):
            targets.record(
                name, sequence, None if ends else target, until, context.progress.arrived
            )
        elif starts and not moved:
            targets.record(name, sequence, before, until, context.progress.arrived)
        if end_use:
            end_use()

    context.target.on_release = note_outcome
    return model
