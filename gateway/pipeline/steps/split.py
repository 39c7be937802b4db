"""Runs a batch that is too large for its model in pieces, and joins their replies."""

import asyncio
from time import monotonic

from gateway.admission.entry import QueueEntry
from gateway.admission.replies import Forecast
from gateway.admission.split_batch import SplitBatch
from gateway.context import RequestContext
from gateway.errors import TooLarge
from gateway.pipeline.codec import Codec
from gateway.pipeline.services import Services
from gateway.pipeline.steps.send import send
from gateway.tensors import batches
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request


def refuse_if_unsplittable(model: Model, request: Request) -> None:
    kind = "streams" if model.decoupled else "keeps state"
    model.check_batch(request.rows, f"it {kind}, so its batches cannot be split")


async def send_in_pieces(
    services: Services, context: RequestContext, model: Model, whole: Request
) -> Reply:
    """Only a few pieces are queued at a time, so that other callers get their turn."""
    context.check()  # decoding may have used up the time
    batch = _admit(services, context, model, whole.rows)
    work = batches.split_work(whole)
    pieces = enumerate(await services.cpu.decoding.run(work, batches.split, whole, model))
    replies: dict[int, Reply] = {}
    claimed, limit = context.claim.size, int(context.settings.limits.max_collected_bytes)

    async def send_some() -> None:
        for index, piece in pieces:
            reply = await send(services, context, model, piece, committed=index > 0)
            batches.check_piece(reply, piece.rows, model, whole.rows)
            replies[index] = reply
            if (expected := reply.size * whole.rows // piece.rows) > limit:
                raise TooLarge(
                    f"the outputs of this batch would take about {expected} bytes, and the "
                    f"limit is {limit} (limits.max_collected_bytes); send fewer items"
                )
            context.claim.grow(claimed + expected)
            if batch:
                batch.piece_ended(monotonic())

    at_once = 2 * model.instances * max(len(services.cluster.holders(model.name)), 1)
    senders = [asyncio.create_task(send_some()) for _ in range(at_once)]
    try:
        await asyncio.gather(*senders)
    finally:
        for sender in senders:
            sender.cancel()
    return batches.join([replies[index] for index in sorted(replies)], model, whole.rows)


async def wait_for_room_to_encode(
    services: Services, context: RequestContext, codec: Codec, reply: Reply
) -> None:
    """The joined tensors are claimed already, but their JSON is several times as large."""
    text = Forecast(services.replies, codec.encode_work(reply))
    if text.needs_room:
        await services.replies.reserve(
            context.claim, text, QueueEntry(context.settings, context.deadline)
        )


def _admit(
    services: Services, context: RequestContext, model: Model, rows: int
) -> SplitBatch | None:
    """None if the model has no queue. The router then looks for another version."""
    queue = services.admission.queues.get(model.key)
    cost = model.max_batch if model.mixes_requests else 1
    piece = QueueEntry(context.settings, context.deadline, context.priority, cost)
    return SplitBatch(queue, piece, rows, model.max_batch, monotonic()) if queue else None
