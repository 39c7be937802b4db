"""Which models may be merged or split, and which of their requests belong together. No I/O."""

from collections.abc import Hashable

from gateway.config.settings import Settings
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request


def why_not_merged(model: Model, settings: Settings) -> str:
    """Empty if the model's requests are merged. An ensemble's merged call reaches its steps."""
    own = {name: settings.for_model(name) for name in model.names}
    if name := next((name for name, each in own.items() if each.merge is False), None):
        return f"models.{name}.merge is false"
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
    if model.counts_requests:
        return (
            "it has a batch_input or batch_output, which would take a merged call for one request"
        )
    if model.stop_input:
        return "it stops requests by their ids, and a merged call has only one"
    if name := next((name for name in own if not settings.allows_retry([name])), None):
        setting = f"retry on an alias of {name}" if own[name].retry else f"models.{name}.retry"
        return f"{setting} is false, and the requests of a failed call would run again"
    if own[model.name].merge == "auto" and model.sees_requests_apart:
        return (
            f"{model.sees_requests_apart}; if it treats each row by itself, "
            f"set models.{model.name}.merge: true"
        )
    return ""


def is_split(model: Model, settings: Settings, callers_word: bool = False) -> bool:
    """Whether someone has said that the rows of a batch are separate items."""
    own = settings.for_model(model.name)
    if model.decoupled or model.sequence_slots or not model.max_batch:
        return False
    if own.split is not None:
        return own.split
    return callers_word or (own.merge is True and not model.counts_requests)


def merge_key(request: Request, version: str) -> Hashable:
    """Requests with equal keys may share a call. None if this one goes alone."""
    inputs, parameters = request.inputs, request.parameters
    if not inputs or "sequence_id" in parameters:
        return None
    layout = [(tensor.name, tensor.datatype, tensor.shape[1:]) for tensor in inputs]
    layout.sort()
    return (
        version,
        *layout,
        # As text, because Python takes 1, 1.0 and True for the same.
        repr(sorted(parameters.items())) if parameters else "",
        repr(request.outputs) if request.outputs else "",
    )
