"""Which models may be merged, and which of their requests belong together. No I/O."""

from collections.abc import Hashable

from gateway.config.settings import ModelSettings
from gateway.context import RequestContext
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request

MAX_CALL_BYTES = 32 * 2**20


def why_not_merged(model: Model, settings: ModelSettings) -> str:
    """Empty if the model's requests are merged."""
    setting = f"models.{model.name}"
    if settings.merge is False:
        return f"{setting}.merge is false"
    if model.sequence_slots:
        return "it keeps state"
    if model.decoupled:
        return "it is decoupled"
    if model.cached:
        return "it has a response cache, which a merged call would miss"
    if model.max_batch < 2:
        return "its max_batch_size is below 2"
    if not all(spec.batched for spec in (*model.inputs.values(), *model.outputs.values())):
        return "it has a shape tensor"
    if any(spec.padded for spec in (*model.inputs.values(), *model.outputs.values())):
        return "it has a tensor whose layout is not row by row"
    if not settings.retry:
        return f"{setting}.retry is false, and the requests of a failed call would run again"
    if settings.merge == "auto" and model.sees_requests_apart:
        return (
            f"{model.sees_requests_apart}; if it treats each row by itself, "
            f"set {setting}.merge: true"
        )
    return ""


def merge_key(context: RequestContext, request: Request) -> Hashable:
    """Requests with equal keys may share a call. None if this one goes alone."""
    inputs, parameters = request.inputs, request.parameters
    if context.sampled or not inputs or "sequence_id" in parameters:
        return None
    layout = [(tensor.name, tensor.datatype, tensor.shape[1:]) for tensor in inputs]
    layout.sort()
    return (
        context.version,
        context.priority,
        *layout,
        # As text, because Python takes 1, 1.0 and True for the same.
        repr(sorted(parameters.items())) if parameters else "",
        repr(request.outputs) if request.outputs else "",
    )
