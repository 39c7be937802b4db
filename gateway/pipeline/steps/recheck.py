"""Gives a refused request another chance, if the model's config is not what we thought.

The model may have been reloaded since the last poll, or its replicas may be in mid-upgrade.
"""

from time import monotonic

from gateway.context import RequestContext
from gateway.errors import GatewayError, InvalidRequest, Unavailable
from gateway.pipeline.services import Services
from gateway.tensors.model import Model
from gateway.triton.failures import ConfigMismatch


async def another_config(
    services: Services, context: RequestContext, refusal: GatewayError, tried: list[Model]
) -> Model:
    """The model under a signature that has not been tried. Raises the refusal if there is none."""
    if not isinstance(refusal, InvalidRequest):
        raise refusal
    if context.answered or (context.sent and not isinstance(refusal, ConfigMismatch)):
        raise refusal  # the model has run
    cluster, name = services.cluster, context.model_name
    await cluster.check_config(name, context.deadline - monotonic())
    version = (cluster.known(name, context.version) or tried[-1]).version
    signatures = [model.signature for model in tried]
    for replica in cluster.live():
        if (model := replica.model(name, version)) and model.signature not in signatures:
            return model
    raise refusal


def changed_too_late(model: Model) -> Unavailable:
    """For a large request, whose body was freed once it had been decoded."""
    return Unavailable(f'the config of model "{model.name}" changed, and nothing ran; retry')
