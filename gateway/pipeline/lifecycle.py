"""The whole life of an inference request, for every front end.

Each step is a file in steps/. A step refuses a request by raising a GatewayError. The deadline,
or a hang-up, ends the request at whichever step it has reached.
"""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from contextlib import aclosing

from gateway.admission.priority import Priority
from gateway.context import RequestContext
from gateway.errors import GatewayError
from gateway.pipeline.codec import Codec, Encoded
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.pipeline.shadow import Answered
from gateway.pipeline.steps.admit import admit_decoding, admit_parsing, admit_upload, expect_reply
from gateway.pipeline.steps.authenticate import authenticate, prioritise
from gateway.pipeline.steps.capture import begin_capture, end_capture
from gateway.pipeline.steps.decode import decode, parse
from gateway.pipeline.steps.encode import encode, encode_streamed
from gateway.pipeline.steps.forward import forward_headers
from gateway.pipeline.steps.hold import hold, must_hold
from gateway.pipeline.steps.offer import end_offer, offer
from gateway.pipeline.steps.order import join_sequence, leave_position, parse_in_order
from gateway.pipeline.steps.recheck import another_model, changed_too_late
from gateway.pipeline.steps.record import (
    as_gateway_error,
    end_span,
    record,
    record_first_token,
    start_span,
)
from gateway.pipeline.steps.resolve import resolve, resolve_body
from gateway.pipeline.steps.restrict import (
    refuse_over_rate,
    restore_in_error,
    restrict_arrival,
    restrict_parameters,
    with_private_id,
)
from gateway.pipeline.steps.rollout import count_for_rollouts
from gateway.pipeline.steps.send import new_attempt, send, send_streaming
from gateway.pipeline.steps.split import (
    refuse_if_unsplittable,
    send_in_pieces,
    wait_for_room_to_encode,
)
from gateway.tensors.model import Model
from gateway.tensors.tensor import PROBE_ID, Request

_KEEP_BODY_BYTES = 256 * 1024  # a body up to this size is kept, so that it can be decoded again


async def serve(services: Services, context: RequestContext, downstream: Downstream) -> None:
    reply = error = None
    context.deadline.start(
        services.far_deadlines
    )  # from here on, the deadline can cancel this task
    try:
        reply = await _handle(services, context, downstream)
    except (Exception, asyncio.CancelledError) as failure:
        error = downstream.present(as_gateway_error(context, failure))
        restore_in_error(context, error)
    context.deadline.stop()
    context.progress.end()
    leave_position(context)
    context.target.release()
    try:
        end_offer(services, context, downstream, error)
        record(services, context, error)  # metrics and the log line
        if context.settings.capture.dir:
            end_capture(services, context, downstream, error)
        if context.span:
            end_span(services, context, downstream, error)
        if services.trials.by_name:
            count_for_rollouts(services, context, downstream, error)
        context.claim.release(keep=reply.size if reply else 0)  # only the reply is in memory
        await downstream.finish(reply, error)
    finally:
        context.claim.release()


async def _handle(
    services: Services, context: RequestContext, downstream: Downstream
) -> Encoded | None:
    # What the headers allow comes first, so that most refusals cost no upload.
    if waiting := authenticate(services, context, downstream):
        await waiting
    start_span(services, context, downstream.route)
    name, version = downstream.read_headers()
    prioritise(context)
    over_rate = None
    if context.settings.tenants:
        over_rate = restrict_arrival(services, context, name, version, downstream.body_size())
    context.is_demand = context.priority is not Priority.LOW and not over_rate
    held = context.settings.scale_to_zero and name and must_hold(services, context, name, version)
    model = await resolve(services, context, name, version) if name and not held else None
    admit_upload(services, context, model, downstream)

    # The body may name the model too, and state a deadline.
    body = await downstream.read_body()
    admit_parsing(services, context, model, downstream)
    codec = await parse_in_order(services, context, model, downstream, body)
    if over_rate:
        refuse_over_rate(services, context, codec.model, codec.version, over_rate)
    if context.claim.size > _KEEP_BODY_BYTES:
        body = []  # the codec keeps what it needs, and frees that once it is decoded
    downstream.watch_for_hang_up()
    if model is None or codec.version != version or codec.sequence_id:
        if context.settings.scale_to_zero:
            await hold(services, context, codec.model, codec.version)
        model = await resolve_body(services, context, codec)
    context.deadline.check()
    if model.hidden_steps and codec.sequence_id and not model.sequence_slots:
        model = dataclasses.replace(model, sequence_slots=1)  # one of them may keep state
    if model.sequence_slots or context.position:
        await join_sequence(services, context, model, codec)

    # This runs once, unless the config turns out to be stale, or an alias's target has gone.
    tried: list[Model] = []
    request = None
    while True:
        try:
            codec.model = model.name  # the reply names what ran, and not an alias
            streams = downstream.wants_stream(model)
            if request is None:
                admit_decoding(services, context, model, codec)
                request = await decode(services, context, model, codec)
                if context.settings.tenants:
                    restrict_parameters(context, model, request)
            if context.settings.capture.dir:
                begin_capture(services, context, downstream, model, codec, request)
            call = request  # another target of an alias may get something else
            if context.settings.forward_headers:
                call = forward_headers(context, downstream, model, call)
            if model.acts_on_ids or call.id == PROBE_ID:
                call = with_private_id(context, call)
            if 0 < model.max_batch < request.rows:
                refuse_if_unsplittable(context, model, codec, request.rows)
            offer(services, context, codec.pieces.rows if codec.pieces else request.rows)
            if not streams:
                reply = await _infer(services, context, model, codec, call)
                return await downstream.compress(reply)
            async with aclosing(_infer_each(services, context, model, codec, call)) as responses:
                return await downstream.stream(responses)
        except GatewayError as refusal:
            tried.append(model)
            model = await another_model(services, context, codec, refusal, tried)
        if body:
            codec, request = await parse(services, context, downstream, body), None
        elif codec.decodes_again:
            request = None
        elif request and model.signature != tried[-1].signature:
            raise changed_too_late(model)


async def _infer(
    services: Services, context: RequestContext, model: Model, codec: Codec, request: Request
) -> Encoded:
    """Sending waits for a turn in the model's queue, calls Triton, and retries if that is safe."""
    if codec.pieces or 0 < model.max_batch < request.rows:
        reply = await send_in_pieces(services, context, model, codec, request)
        await wait_for_room_to_encode(context, codec, reply)
    else:
        expect_reply(services, context, model, codec, request)
        reply = await send(services, new_attempt(services, context, model, request))
    if services.trials.by_name:
        context.answered = Answered(model, codec, request, reply)
    return await encode(services, context, codec, request, reply)


async def _infer_each(
    services: Services, context: RequestContext, model: Model, codec: Codec, request: Request
) -> AsyncGenerator[Encoded, None]:
    if not model.decoupled:
        whole = await _infer(services, context, model, codec, request)
        record_first_token(services, context, model)
        yield whole
        return
    expect_reply(services, context, model, codec, request)
    async with aclosing(send_streaming(services, context, model, request)) as replies:
        first = True
        async for reply in replies:
            if first:
                record_first_token(services, context, model)
            first = False
            yield await encode_streamed(services, context, codec, reply)
    if context.recording:
        context.recording.end_stream()
