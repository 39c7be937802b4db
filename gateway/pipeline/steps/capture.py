"""Keeps a sample of the requests with their answers. Runs only where `capture.dir` is set."""

import json
import random
import time
from time import monotonic

from gateway.admission.priority import Priority
from gateway.capture.recorder import MAX_RECORD_BYTES, REPLAY
from gateway.capture.recording import Recording
from gateway.capture.schema import Flag, Row
from gateway.context import RequestContext
from gateway.errors import GatewayError
from gateway.pipeline.codec import Codec
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.routing.sequence_table import digest
from gateway.telemetry.logs import fields, log
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request

_MAX_ERROR = 4000
_LOW = Priority.LOW


def begin_capture(
    services: Services,
    context: RequestContext,
    downstream: Downstream,
    model: Model,
    codec: Codec,
    request: Request,
) -> None:
    """For each model that the request is tried on. It has no forwarded header or private id yet."""
    earlier, context.recording = context.recording, None
    if earlier:
        earlier.take()
    sequence = codec.sequence_id if model.sequence_slots else None
    if sequence:  # all of its steps or none, on every gateway
        context.capture_draw = digest(context.tenant.name, sequence) % 2**53 / 2**53
    if not _is_sampled(context, model.name) or _is_replay(context, downstream):
        return
    limit = min(MAX_RECORD_BYTES, context.settings.capture.max_bytes // 4)
    flags, parameters = _flags(context, model, codec, request), request.parameters
    if context.sequence_ids:
        parameters = parameters | {"sequence_id": context.sequence_ids[0]}
    recording = context.recording = Recording(services.recorder, limit, flags, request, parameters)
    if request.id and request.id != context.caller.request_id:
        recording.body_id = request.id
    if sequence:
        recording.sequence, recording.model_key = json.dumps(sequence), model.key
        recording.flags |= Flag.STARTS * codec.sequence_start | Flag.ENDS * codec.sequence_end
        if earlier and earlier.model_key == model.key:
            recording.step = earlier.step
        else:
            key, until = (context.tenant.name, model.key, sequence), context.deadline.at
            recording.step = services.step_numbers.next(key, until + model.sequence_idle)


def _flags(context: RequestContext, model: Model, codec: Codec, request: Request) -> int:
    flags = Flag.BATCHED if model.max_batch else 0
    if codec.one_item:
        flags |= Flag.ONE_ITEM
    if context.caller.may_split or codec.separate_items or 0 < model.max_batch < request.rows:
        flags |= Flag.SPLITS
    if codec.pieces:
        flags |= Flag.PIECES | Flag.CUT
    if model.decoupled:
        flags |= Flag.STREAM | Flag.CUT
    return flags


def end_capture(
    services: Services, context: RequestContext, downstream: Downstream, error: GatewayError | None
) -> None:
    """A request that was refused before it was decoded is kept without inputs."""
    recorder, target, progress = services.recorder, context.target, context.progress
    model, asked = target.name, target.asked[0]
    if not (recording := context.recording):
        if not model and asked in context.settings.models and context.tenant.may_use(asked):
            model = asked  # Triton lacks it, but no caller has made this name up
        if not (model and _is_sampled(context, model)):
            return
        if _is_replay(context, downstream):
            _note_replay(services, context, model)
            return
        recording = Recording(recorder, 0, 0, None, {})
    requests, responses = recording.take()
    if recording.dropped:
        recorder.count(model, recording.dropped)
        return
    to_wall_clock = time.time() - (now := monotonic())
    sent = 0.0
    if progress.sent:
        sent = to_wall_clock + now
        if recording.sequence:  # a later step's answer may be encoded sooner
            sent = to_wall_clock + dict(progress.stages).get("triton", now)
    row = (
        context.caller.request_id,
        recording.body_id,
        progress.arrived + to_wall_clock,
        context.tenant.name,
        model,
        asked if asked != model else "",
        progress.version or target.found_version,
        error.status if error else 200,
        error.code if error else "ok",
        error.message[:_MAX_ERROR].encode(errors="replace").decode() if error else "",
        (now - progress.arrived) * 1000,
        progress.seconds.get("triton", 0.0) * 1000,
        recording.flags,
        recording.sequence,
        recording.step,
        sent,
        requests,
        responses,
    )
    context.is_captured = recorder.add(tuple.__new__(Row, row))  # twice as fast as Row(...)


def _is_sampled(context: RequestContext, model: str) -> bool:
    """One draw holds for the whole request, even if it moves to another target of its alias."""
    share, asked = context.settings.for_model(model).capture, context.target.asked[0]
    if asked != model:
        share = max(share, context.settings.for_model(asked).capture)
    if share in (0, 1):
        return share == 1
    if context.capture_draw is None:
        context.capture_draw = random.random()
    return context.capture_draw < share


def _is_replay(context: RequestContext, downstream: Downstream) -> bool:
    return context.caller.priority is _LOW and any(
        value.strip().lower() == b"true" for value in downstream.header_values("x-replay")
    )


def _note_replay(services: Services, context: RequestContext, model: str) -> None:
    """Any caller can send the header, so it does not go unseen."""
    services.recorder.count(model, REPLAY)
    tenant = context.tenant.name
    if (skipped := services.log_throttle.admit(f"replay {tenant}", monotonic())) is not None:
        line = {"request_id": context.caller.request_id, "tenant": tenant, "model": model}
        log.info("a replay is not captured", extra=fields(**line, similar_skipped=skipped))
