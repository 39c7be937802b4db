"""Keeps the steps of a sequence in the order in which their bodies arrived.

A step could overtake an earlier one while that is parsed or decoded, waits for a permit, or is on
another connection to Triton. So each sequence has a queue, and only its first step is sent.
"""

from gateway.context import RequestContext
from gateway.errors import Overloaded
from gateway.pipeline.codec import Codec
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.pipeline.steps.decode import parse
from gateway.runtime.executor import INLINE_BYTES
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer


async def parse_in_order(
    services: Services,
    context: RequestContext,
    model: Model | None,
    downstream: Downstream,
    body: list[Buffer],
) -> Codec:
    """A step keeps the place at which its body arrived. A small body is parsed without a pause."""
    if model and not (model.sequence_slots or model.hidden_steps):
        return await parse(services, context, downstream, body)
    order, tenant = services.arrival_order, context.tenant.name
    large = downstream.parse_work(context.claim.size) >= INLINE_BYTES
    unparsed = order.add(tenant, body) if large else None
    try:
        codec = await parse(services, context, downstream, body)
        if isinstance(codec.sequence_id, int | str):
            context.position = order.join(tenant, codec.sequence_id, unparsed)
        return codec
    finally:
        if unparsed:
            order.remove(unparsed)


async def wait_for_earlier_bodies(
    services: Services, context: RequestContext, codec: Codec
) -> None:
    order = services.arrival_order
    # A step that has waited for its model to load has given up its place.
    context.position = context.position or order.join(context.tenant.name, codec.sequence_id)
    await order.wait_until_first(context.position)


async def join_sequence(
    services: Services, context: RequestContext, model: Model, codec: Codec
) -> None:
    sequence = codec.sequence_id
    if not (model.sequence_slots and isinstance(sequence, int | str)):
        leave_position(context)
        return
    await wait_for_earlier_bodies(services, context, codec)
    leave_position(context)
    owner = f"{context.tenant.name}/{model.name}"
    steps = services.sequences.sizes[owner]
    context.position = services.sequences.join(owner, sequence)
    if steps >= context.settings.limits.max_queued_requests and not context.position.first.is_set():
        raise Overloaded(
            f'model "{model.name}" is overloaded: {steps} steps of sequences are waiting '
            "(limits.max_queued_requests); wait for a step's answer before you send the next",
            reason="queue_full",
        )


def leave_position(context: RequestContext) -> None:
    if context.position:
        context.position.leave()
        context.position = None
