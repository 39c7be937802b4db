"""Turns the caller's body into tensors. Large bodies wait their turn for the CPU."""

from gateway.context import RequestContext
from gateway.pipeline.codec import Codec
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer, Request


async def parse(
    services: Services, context: RequestContext, downstream: Downstream, body: list[Buffer]
) -> Codec:
    """Reads the body's structure. Its values must wait for the model, which has their datatypes."""
    work = downstream.parse_work(context.claim.size)
    codec = await services.cpu.parsing.run(work, downstream.parse, body)
    if codec.timeout:
        context.deadline.state(codec.timeout)
    return codec


async def decode(
    services: Services, context: RequestContext, model: Model, codec: Codec
) -> Request:
    if preparing := codec.prepare(model):
        await preparing
    request = await services.cpu.decoding.run(
        codec.decode_work, codec.decode, model, context.caller.request_id
    )
    if model.nested:
        model.check_nested_sequence(request)
    context.claim.grow(request.size)
    return request
