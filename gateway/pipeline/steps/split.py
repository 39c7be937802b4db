"""Runs a batch that is too large for its model in pieces, and joins their replies."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterator
from time import monotonic

from gateway.admission import refusals
from gateway.admission.budget import SMALL
from gateway.admission.job import Job
from gateway.admission.replies import LONGEST_WAIT
from gateway.admission.split_batch import SplitBatch
from gateway.context import RequestContext
from gateway.errors import InvalidRequest, TooLarge, Unavailable
from gateway.pipeline.codec import Codec, Pieces
from gateway.pipeline.services import Services
from gateway.pipeline.steps.resolve import keep_version
from gateway.pipeline.steps.send import new_attempt, send
from gateway.routing.merge_rules import is_split
from gateway.tensors import batches
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.triton.failures import ModelGone
from gateway.triton.replica import refresh

_POLL_TIMEOUT = 1.0
_LOOK_FOR_ROOM_EVERY = 0.01


class Rows(Pieces):
    """For tensors that are cut as they are."""

    def __init__(self, model: Model, rows: int, cut: Callable[[int, int], Request]) -> None:
        self.rows, self.usual_rows, self._model, self._cut = rows, model.max_batch, model, cut

    def furthest_end(self, start: int) -> int:
        return min(start + self.usual_rows, self.rows)

    def request(self, start: int, end: int) -> Request:
        return self._cut(start, end - start)

    def reduce(self, start: int, end: int, reply: Reply) -> Reply:
        batches.check_piece(reply, end - start, self._model, self.rows)
        return reply

    def join(self, replies: list[Reply]) -> Reply:
        return batches.join(replies, self._model, self.rows)


def refuse_if_unsplittable(context: RequestContext, model: Model, codec: Codec, rows: int) -> None:
    """For a batch that is too large. Its first axis may hold candidates or time steps instead."""
    setting = f"models.{model.name}.split"
    if model.decoupled or model.sequence_slots:
        why = (
            f"it {'streams' if model.decoupled else 'keeps state'}, so its batches cannot be split"
        )
    elif codec.separate_items or is_split(model, context.settings, context.caller.may_split):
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
    services: Services, context: RequestContext, model: Model, codec: Codec, decoded: Request
) -> Reply:
    context.deadline.check()  # decoding may have used up the time
    keep_version(context, model)
    if not (pieces := codec.pieces):
        work = batches.split_work(decoded)
        pieces = Rows(
            model,
            decoded.rows,
            await services.cpu.decoding.run(work, batches.cutter, decoded, model),
        )
    context.claim.grow(context.claim.size + pieces.size)
    piece = Job(
        context.settings, model, context.deadline.at, context.priority, rows=pieces.usual_rows
    )
    batch = services.admission.split(piece, pieces.rows, monotonic())
    spans, replies = _spans(pieces, batch), dict[int, Reply]()
    claimed, limit = context.claim.size, int(context.settings.limits.max_collected_bytes)
    recording = context.recording if codec.pieces else None  # other batches are kept whole

    async def send_some() -> None:
        for start, end in spans:
            made = await services.cpu.decoding.run(
                pieces.request_work(start, end), pieces.request, start, end
            )
            request = dataclasses.replace(decoded, inputs=made.inputs, rows=made.rows)
            if recording:
                recording.add_piece(start, request)
            attempt = new_attempt(services, context, model, request, piece=True)
            attempt.committed, typical = start > 0, batch.size.sent(end - start)
            began = monotonic()
            reply = await send(services, attempt)
            if recording:
                recording.add_reply(reply, start)
            if typical:
                batch.size.ended(end - start, monotonic() - began)
            work = pieces.reduce_work(reply)
            reply = replies[start] = await services.cpu.encoding.run(
                work, pieces.reduce, start, end, reply
            )
            batch.piece_ended(end - start, monotonic())
            if (expected := reply.size * pieces.rows // (end - start)) > limit:
                raise TooLarge(
                    f"the outputs of this batch would take about {expected} bytes, and the "
                    f"limit is {limit} (limits.max_collected_bytes); send fewer items"
                )
            context.claim.grow(claimed + expected)

    await _run_all(
        services, model, [asyncio.create_task(send_some()) for _ in range(batch.at_once)]
    )
    return pieces.join([replies[start] for start in sorted(replies)])


def _spans(pieces: Pieces, batch: SplitBatch) -> Iterator[tuple[int, int]]:
    start = 0
    while start < pieces.rows:
        end = int(min(pieces.furthest_end(start), start + batch.next_rows(monotonic())))
        yield start, end
        start = end


async def _run_all(services: Services, model: Model, senders: list[asyncio.Task[None]]) -> None:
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


async def wait_for_room_to_encode(context: RequestContext, codec: Codec, reply: Reply) -> None:
    """The joined tensors are claimed already, but their JSON is several times as large."""
    size, until = codec.encode_work(reply), monotonic() + LONGEST_WAIT * context.deadline.left()
    while size > SMALL and not context.claim.reserve_reply(size):
        if monotonic() > until:
            raise refusals.no_room(context.target.name)
        await asyncio.sleep(_LOOK_FOR_ROOM_EVERY)
