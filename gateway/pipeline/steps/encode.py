"""Turns Triton's reply into the caller's format. Large replies wait their turn for the CPU."""

from gateway.context import RequestContext
from gateway.pipeline.codec import Codec, Encoded
from gateway.pipeline.services import Services
from gateway.tensors.tensor import Reply, Request


async def encode(
    services: Services, context: RequestContext, codec: Codec, request: Request, reply: Reply
) -> Encoded:
    context.enter("encode")
    context.claim.set(max(context.claim.size, request.size + reply.size))
    work = codec.encode_work(reply)
    if not codec.binary_reply:
        services.cpu.last_encode_work[context.model_name] = work
    return await services.cpu.encoding.run(work, codec.encode, reply)


async def encode_streamed(services: Services, codec: Codec, reply: Reply) -> Encoded:
    """Triton works on the next response meanwhile, so this time counts as Triton's."""
    return await services.cpu.encoding.run(codec.encode_work(reply), codec.encode, reply)
