"""Runs a batch that is too large for its model in pieces, and joins their replies."""

import asyncio
import dataclasses
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from time import monotonic
from typing import TypeVar

from gateway.admission.entry import QueueEntry
from gateway.admission.piece_size import PieceSize
from gateway.admission.replies import ReplyForecast
from gateway.admission.split_batch import SplitBatch
from gateway.context import RequestContext
from gateway.errors import InvalidRequest, TooLarge, Unavailable
from gateway.merging.rules import is_split
from gateway.pipeline.codec import Codec, Pieces
from gateway.pipeline.services import Services
from gateway.pipeline.steps.send import send
from gateway.tensors import batches
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.triton.failures import ModelGone
from gateway.triton.replica import refresh

T = TypeVar("T")

_POLL_TIMEOUT = 1.0


def refuse_if_unsplittable(context: RequestContext, model: Model, codec: Codec, rows: int) -> None:
    """For a batch that is too large. Its first axis may hold candidates or time steps instead."""
    setting = f"models.{model.name}.split"
    if model.decoupled or model.sequence_slots:
        why = (
            f"it {'streams' if model.decoupled else 'keeps state'}, so its batches cannot be split"
        )
    elif codec.separate_items or is_split(model, context.settings, context.may_split):
        return
    elif context.settings.for_model(model.name).split is False:
        why = f"send fewer rows, since {setting} is false"
    else:
        why = (
            "if its rows are separate items, it can run in pieces: send the header "
            f"X-Split-Batch: true, or set {setting}: true"
        )
    raise InvalidRequest(
        f'batch-size must be <= {model.max_batch} for model "{model.name}", '
        f"and this one is {rows}; {why}"
    )


async def send_in_pieces(
    services: Services, context: RequestContext, model: Model, codec: Codec, whole: Request
) -> Reply:
    context.check()  # decoding may have used up the time
    context.version = model.version  # or Triton would pick its newest for each piece
    if codec.pieces:
        return await _send_codecs_pieces(services, context, model, codec.pieces, whole)
    batch = _admit(services, context, model, whole.rows, model.max_batch)
    cut = await services.cpu.decoding.run(batches.split_work(whole), batches.cutter, whole, model)
    size = PieceSize(model.max_batch, _at_once(services, model))

    def pieces() -> Iterator[tuple[int, int]]:
        first = 0
        while first < whole.rows:
            queue = services.admission.queues.get(model.key)
            rows = size.choose(queue.shortest_timeout(context.priority) if queue else math.inf)
            yield first, (rows := min(rows, whole.rows - first))
            first += rows

    async def send_next(place: tuple[int, int]) -> tuple[Reply, int]:
        (first, rows), began = place, monotonic()
        typical = size.sent(rows)
        reply = await send(services, context, model, cut(first, rows), committed=first > 0)
        if typical:
            size.ended(rows, monotonic() - began)
        batches.check_piece(reply, rows, model, whole.rows)
        if batch:
            batch.piece_ended(monotonic(), rows / model.max_batch)
        return reply, reply.size * whole.rows // rows

    replies = await _send_all(services, context, model, pieces(), send_next)
    return batches.join(replies, model, whole.rows)


async def _send_codecs_pieces(
    services: Services, context: RequestContext, model: Model, pieces: Pieces, first: Request
) -> Reply:
    cpu = services.cpu
    context.claim.grow(context.claim.size + pieces.size)
    batch = _admit(services, context, model, pieces.rows, pieces.rows / pieces.count)

    async def send_next(index: int) -> tuple[Reply, int]:
        piece = first
        if index:
            made = await cpu.decoding.run(pieces.request_work(index), pieces.request, index)
            piece = dataclasses.replace(first, inputs=made.inputs, rows=made.rows)
        reply = await send(services, context, model, piece, committed=index > 0)
        reply = await cpu.encoding.run(pieces.reduce_work(reply), pieces.reduce, index, reply)
        if batch:
            batch.piece_ended(monotonic())
        return reply, reply.size * pieces.rows // piece.rows

    replies = await _send_all(services, context, model, range(pieces.count), send_next)
    return batches.join_rows(replies, model)


async def _send_all(
    services: Services,
    context: RequestContext,
    model: Model,
    pieces: Iterable[T],
    send_next: Callable[[T], Awaitable[tuple[Reply, int]]],
) -> list[Reply]:
    """Only a few pieces are queued at a time, so that other callers get their turn.

    `send_next` gives a piece's reply, and the size that this suggests for all of them together.
    """
    numbered = enumerate(pieces)
    replies: dict[int, Reply] = {}
    claimed, limit = context.claim.size, int(context.settings.limits.max_collected_bytes)

    async def send_some() -> None:
        for index, piece in numbered:
            replies[index], expected = await send_next(piece)
            if expected > limit:
                raise TooLarge(
                    f"the outputs of this batch would take about {expected} bytes, and the "
                    f"limit is {limit} (limits.max_collected_bytes); send fewer items"
                )
            context.claim.grow(claimed + expected)

    senders = [asyncio.create_task(send_some()) for _ in range(_at_once(services, model))]
    try:
        await asyncio.gather(*senders)
    except (ModelGone, Unavailable) as error:
        held = services.cluster.holders(model.name, model.version)
        if isinstance(error, Unavailable) and held:
            raise
        for sender in senders:
            sender.cancel()
        await refresh(services.cluster.live(), _POLL_TIMEOUT)  # so that a retry finds its successor
        raise Unavailable(
            f'this batch began on version {model.version} of model "{model.name}", which has '
            "been unloaded, or lost with its replica; retry"
        ) from None
    finally:
        for sender in senders:
            sender.cancel()
    return [replies[index] for index in range(len(replies))]


def _at_once(services: Services, model: Model) -> int:
    return 2 * model.instances * max(len(services.cluster.holders(model.name, model.version)), 1)


async def wait_for_room_to_encode(
    services: Services, context: RequestContext, codec: Codec, reply: Reply
) -> None:
    """The joined tensors are claimed already, but their JSON is several times as large."""
    text = ReplyForecast(services.replies, codec.encode_work(reply))
    if text.needs_room:
        await services.replies.reserve(
            context.claim, text, QueueEntry(context.settings, context.deadline)
        )


def _admit(
    services: Services, context: RequestContext, model: Model, rows: int, rows_per_piece: float
) -> SplitBatch | None:
    """None if the model has no queue. The router then looks for another version."""
    queue = services.admission.queues.get(model.key)
    each = math.ceil(rows_per_piece)
    cost = each if model.mixes_requests else 1
    piece = QueueEntry(context.settings, context.deadline, context.priority, cost)
    return SplitBatch(queue, piece, rows, each, monotonic()) if queue else None
