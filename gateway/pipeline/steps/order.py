"""Keeps the steps of a sequence in the order in which their bodies arrived.

A step could overtake an earlier one while that is parsed or decoded, waits for a permit, or is on
another connection to Triton. So each sequence has a queue, and only its first step is sent.
"""

from gateway.context import RequestContext
from gateway.errors import Overloaded
from gateway.pipeline.codec import Codec
from gateway.pipeline.services import Services
from gateway.runtime.executor import INLINE_BYTES
from gateway.tensors.model import Model


def note_arrival(services: Services, context: RequestContext, model: Model | None) -> None:
    """Until a body is parsed, its sequence is unknown. A small one is parsed without a pause."""
    if context.claim.size >= INLINE_BYTES and (model is None or model.sequence_slots):
        context.position = services.unparsed.join()


async def wait_for_earlier_bodies(services: Services, context: RequestContext) -> None:
    if context.position or services.unparsed.sizes:
        context.position = context.position or services.unparsed.join()
        await context.position.first.wait()


async def join_sequence(
    services: Services, context: RequestContext, model: Model, codec: Codec
) -> None:
    sequence = codec.sequence_id
    if not (model.sequence_slots and isinstance(sequence, int | str)):
        context.leave_position()
        return
    await wait_for_earlier_bodies(services, context)
    context.leave_position()
    owner = f"{context.tenant.name}/{model.name}"
    steps = services.sequences.sizes[owner]
    context.position = services.sequences.join(owner, sequence)
    if steps >= context.settings.limits.max_queued_requests and not context.position.first.is_set():
        raise Overloaded(
            f'model "{model.name}" is overloaded: {steps} steps of sequences are waiting '
            "(limits.max_queued_requests); wait for a step's answer before you send the next",
            reason="queue_full",
        )
