"""Refuses a request that has no chance, before the work of reading or decoding it is done.

The check is made before each costly stage, because other requests may get ahead meanwhile. The
last word is the model's scheduler, which gets the request when it is sent.
"""

from time import monotonic

from gateway.admission.cpu import Stage
from gateway.admission.job import Job
from gateway.context import RequestContext
from gateway.pipeline.codec import Codec
from gateway.pipeline.downstream import Downstream
from gateway.pipeline.services import Services
from gateway.runtime.executor import INLINE_BYTES
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request


def admit_upload(
    services: Services, context: RequestContext, model: Model | None, downstream: Downstream
) -> None:
    """Also claims the body's bytes. `model` is None if only the body names it."""
    size = downstream.body_size()
    work = downstream.parse_work(size)
    if model and _deadline_is_final(context, downstream):
        _refuse_if_hopeless(services, context, model, Stage.UPLOAD, work)
    context.claim.assign(context.target.name, context.priority)
    context.claim.grow(size)
    if work >= INLINE_BYTES:
        services.cpu.expect_body(context.claim, work)


def admit_parsing(
    services: Services, context: RequestContext, model: Model | None, downstream: Downstream
) -> None:
    context.body_size = context.claim.size
    work = downstream.parse_work(context.body_size)
    if work >= INLINE_BYTES:
        services.cpu.forget_body(context.claim)
        if model and _deadline_is_final(context, downstream):
            _refuse_if_hopeless(services, context, model, Stage.PARSE, work)


def admit_decoding(services: Services, context: RequestContext, model: Model, codec: Codec) -> None:
    context.claim.assign(context.target.name, context.priority)
    encode_work = 0 if codec.binary_reply else services.cpu.last_encode_work.get(model.name, 0)
    _refuse_if_hopeless(services, context, model, Stage.DECODE, codec.decode_work, encode_work)


def expect_reply(
    services: Services, context: RequestContext, model: Model, codec: Codec, request: Request
) -> None:
    """If the reply is likely to be large, the request will be sent only once there is room."""
    context.forecast = services.replies.of(model, request, codec.binary_reply)


def _deadline_is_final(context: RequestContext, downstream: Downstream) -> bool:
    """A body can shorten a stated deadline, but it can lengthen a default one."""
    return context.deadline.is_stated or not downstream.body_may_set_deadline


def _refuse_if_hopeless(
    services: Services,
    context: RequestContext,
    model: Model,
    stage: Stage,
    decode_work: int,
    encode_work: int = 0,
) -> None:
    if model.sequence_slots or model.stop_input:
        return  # it may be a later step of a sequence, or a stop, which must not be refused
    left = context.deadline.left()
    services.cpu.refuse_if_hopeless(model.name, stage, left, decode_work, encode_work)
    scheduler, settings = services.admission.schedulers.get(model.key), context.settings
    if scheduler and scheduler.waiting.length:
        job = Job(settings, model, context.deadline.at, context.priority, context.tenant.name)
        if not services.plans.of(model, settings).why_not_merged:
            job.merge_key = ()
        if refusal := scheduler.refusal(job, monotonic()):
            raise refusal
