"""Turns Triton's reply into the caller's format. Large replies wait their turn for the CPU."""

from gateway.admission.budget import TINY
from gateway.admission.replies import DECAY
from gateway.context import RequestContext
from gateway.pipeline.codec import Codec, Encoded
from gateway.pipeline.services import Services
from gateway.pipeline.steps.restrict import restore_in_reply
from gateway.runtime.executor import INLINE_BYTES
from gateway.tensors.tensor import Reply, Request

# Behind the response that its caller is reading, a stream holds three more. gRPC holds about as
# much again.
_RESPONSES_HELD = 7


async def encode(
    services: Services, context: RequestContext, codec: Codec, request: Request, reply: Reply
) -> Encoded:
    context.progress.enter("encode")
    if context.sequence_ids:
        restore_in_reply(context, reply)
    if context.recording:
        context.recording.reply = reply
    work = codec.encode_work(reply)
    size = reply.size + work
    if context.forecast:
        context.forecast.learn(size)
    if size > TINY or context.claim.total > TINY:  # or else it is claimed once it is encoded
        context.claim.hold_reply(request.size, size)
    if codec.decode_work + work >= INLINE_BYTES:
        (_, sent), (_, answered) = context.progress.stages[-2:]
        services.cpu.record_answer(context.target.name, answered - sent)
    if not codec.binary_reply:
        services.cpu.last_encode_work[context.target.name] = work
    return await services.cpu.encoding.run(work, codec.encode, reply)


async def encode_streamed(
    services: Services, context: RequestContext, codec: Codec, reply: Reply
) -> Encoded:
    """Triton works on the next response meanwhile, so this time counts as Triton's."""
    if context.sequence_ids:
        restore_in_reply(context, reply)
    if context.recording:
        context.recording.add_reply(reply)
    claim, work = context.claim, codec.encode_work(reply)
    size = _RESPONSES_HELD * reply.size + work
    if context.forecast:
        context.forecast.learn(size)
    claim.hold_reply(claim.size, max(size, int(claim.reply * DECAY)))
    return await services.cpu.encoding.run(work, codec.encode, reply)
