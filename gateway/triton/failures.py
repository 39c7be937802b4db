"""Turns Triton's errors into the gateway's, by their status and their text."""

import re

from grpc import StatusCode

from gateway.errors import (
    GatewayError,
    InvalidRequest,
    ModelError,
    NotFound,
    Overloaded,
    ReplicaLost,
    Unavailable,
)
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton import messages


class NotSent(Unavailable):
    """There was no connection to send the request on, or Triton did not let it in."""


class Stopping(Unavailable):
    """Triton is shutting down."""


class ModelGone(NotFound):
    """This replica no longer has the model."""


class ProcessGone(ModelError):
    """One of the model's processes has died."""


class Raised(ModelError):
    """The model ran and crashed, as on an exception or a CUDA fault. It chose no status."""


class RefusedByTriton(InvalidRequest):
    """Triton's own checks refused the request, so it never reached the model."""


class ConfigMismatch(RefusedByTriton):
    """The request does not fit the model's config on this replica."""


class SequenceUnknown(InvalidRequest):
    """This replica holds no state for the sequence."""


class SequenceLost(ReplicaLost):
    """The sequence's state has gone, and this step did not run."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why}; this step did not run: begin again with sequence_start")


class MayStillRun(ModelError):
    """An error that does not show that Triton has finished with the request."""


class NeverAnswered(MayStillRun):
    """The gateway stopped waiting for Triton's answer."""


RESTRICTION = "Triton refuses the gateway's call, under --grpc-restricted-protocol"

_INCONCLUSIVE = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)

# ONNX's node names look like paths, as in Name:'/embeddings/Gather'.
_PATH = re.compile(
    r"(?P<node>(?:Name:|Node:|[Nn]ode \(?)'?/[\w./-]*)|(?<![\w/])(?:/[\w.@+~-]+){2,}/?"
)


def lost(why: str) -> ReplicaLost:
    return ReplicaLost(
        "the connection to Triton broke after the request was sent, so it may have run; "
        "retry if that is safe",
        detail=why,
    )


def restriction(text: str) -> str:
    """The cause and the fix, if Triton's error is that of a restricted call. Otherwise empty."""
    if not (match := messages.RESTRICTED.match(text)):
        return ""
    header = match["header"]
    fix = f"give {header.lower()} its value in the setting triton_metadata"
    if header != header.lower():  # gRPC allows no capitals in a name, so nothing can match it
        fix = f"write the key in that flag in lower case, and {fix}"
    return f"{RESTRICTION}; {fix}"


def classify(
    status: StatusCode | None, text: str, model: Model, request: Request, connected: bool
) -> GatewayError:
    """What the text claims; see confirm.py. `status` is None for an error inside a stream."""
    name, (words, in_a_step) = model.name, messages.own_words(text, request.id)
    if status is StatusCode.UNIMPLEMENTED and messages.DECOUPLED.match(text):
        return ConfigMismatch(public_message(text))
    if status in (StatusCode.INVALID_ARGUMENT, None) and messages.CALLERS_MISTAKE.match(words):
        unstarted = messages.SEQUENCE_NOT_STARTED.match(words)
        if unstarted and unstarted["id"] == str(request.parameters.get("sequence_id")):
            own = unstarted["model"] in model.names or model.hidden_steps
            return (SequenceUnknown if own else RefusedByTriton)(public_message(text))
        stale = messages.CONFIG_MISMATCH.match(words) and not in_a_step
        return (ConfigMismatch if stale else RefusedByTriton)(public_message(text))
    if status in (StatusCode.INTERNAL, None) and messages.PROCESS_GONE.match(words):
        return ProcessGone(f'a process of model "{name}" has died; restart Triton', detail=text)
    if messages.names_unknown_model(words, name) and not in_a_step:
        return ModelGone(public_message(text))
    if status in (StatusCode.UNAVAILABLE, None):
        if messages.NOT_ACCEPTED.match(text):
            return NotSent("Triton is shutting down; retry")
        if restricted := restriction(text):
            return NotSent(restricted)
        if messages.QUEUE_REFUSED.match(words):
            message = f'Triton\'s queue for model "{name}" is full ({words}); retry later'
            return Overloaded(message, reason="triton_queue")
        if messages.STOPPING.match(words):
            return lost(text) if in_a_step else Stopping("Triton is shutting down; retry")
    if messages.BROKEN_STREAM.match(text) or (
        status in _INCONCLUSIVE and (not connected or messages.BROKEN_CONNECTION.search(text))
    ):
        return lost(text)
    return model_error(status, text, name)


def model_error(status: StatusCode | None, text: str, model: str) -> GatewayError:
    """The error as the model's own."""
    if status is StatusCode.INVALID_ARGUMENT:
        return InvalidRequest(public_message(text))
    message = f'model "{model}" failed: {public_message(text)}'
    if status is None or status is StatusCode.INTERNAL:
        return Raised(message, detail=text)
    error = (MayStillRun if status in _INCONCLUSIVE else ModelError)(message, detail=text)
    error.model_status = status.name
    return error


def is_models_answer(error: GatewayError) -> bool:
    """Whether the model ran and gave this error, so that it is alive."""
    return type(error) in (Raised, ModelError, InvalidRequest)


def bad_input(text: str, request: Request) -> InvalidRequest | None:
    """For a request that ran alone. A step's input is not the caller's, but follows from it."""
    is_bad = messages.BAD_INPUT.match(messages.own_words(text, request.id)[0])
    return InvalidRequest(public_message(text)) if is_bad else None


def public_message(text: str) -> str:
    """Triton's error text as a caller may see it: without tracebacks or file paths."""
    text = messages.TRACEBACK.sub("", messages.WRAPPING.sub("", text[:8000]))
    return " ".join(_PATH.sub(lambda found: found["node"] or "<path>", text).split())[:1000]
