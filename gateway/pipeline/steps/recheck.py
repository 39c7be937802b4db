"""Gives a refused request another chance, on another target or under another config.

The model may have been reloaded since the last poll, or its replicas may be in mid-upgrade.
"""

from gateway.context import RequestContext
from gateway.errors import GatewayError, Unavailable
from gateway.pipeline.codec import Codec
from gateway.pipeline.services import Services
from gateway.pipeline.steps.hold import hold_again
from gateway.pipeline.steps.resolve import another_target
from gateway.routing.retry import Allowance, Outcome, Retry
from gateway.tensors.model import Model


async def another_model(
    services: Services,
    context: RequestContext,
    codec: Codec,
    refusal: GatewayError,
    tried: list[Model],
) -> Model:
    """Raises the refusal if there is none."""
    progress, options = context.progress, []
    # One piece may be running while another is refused.
    may_repeat = not progress.in_pieces or context.settings.allows_retry(tried[-1].names)
    if may_repeat and not progress.answered:
        options = services.router.policy.options(Outcome.of(refusal, progress.sent), Allowance())
    if Retry.DECODED_AGAIN in options:
        return await _another_config(services, context, refusal, tried)
    if Retry.ON_ANOTHER_TARGET in options and (
        other := await another_target(services, context, codec, refusal)
    ):
        return other
    may_hold = context.settings.scale_to_zero and Retry.ON_ANOTHER_TARGET in options
    if may_hold and (model := await hold_again(services, context, codec, refusal)):
        return model
    raise refusal


async def _another_config(
    services: Services, context: RequestContext, refusal: GatewayError, tried: list[Model]
) -> Model:
    """The model under a signature that has not been tried."""
    cluster, name = services.cluster, context.target.name
    await cluster.check_config(name, context.deadline.left())
    version = (cluster.known(name, context.target.version) or tried[-1]).version
    signatures = [model.signature for model in tried]
    for replica in cluster.live():
        if (model := replica.model(name, version)) and model.signature not in signatures:
            return model
    raise refusal


def changed_too_late(model: Model) -> Unavailable:
    """For a large request, whose body was freed once it had been decoded."""
    return Unavailable(f'the config of model "{model.name}" changed, and nothing ran; retry')
