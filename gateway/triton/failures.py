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


class MayStillRun(ModelError):
    """An error that does not show that Triton has finished with the request."""


class NeverAnswered(MayStillRun):
    """The gateway stopped waiting for Triton's answer."""


RESTRICTION = "Triton refuses the gateway's call, under --grpc-restricted-protocol"

_INCONCLUSIVE = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)

_PATH = re.compile(r"(?<![\w/])(?:/[\w.@+~-]+){2,}/?")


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


def classify(status: StatusCode | None, text: str, model: str, connected: bool) -> GatewayError:
    """`status` is None for an error inside a stream."""
    said = public_message(text)
    if status in (StatusCode.INVALID_ARGUMENT, None) and messages.CONFIG_MISMATCH.match(text):
        return ConfigMismatch(said)
    if status is StatusCode.UNIMPLEMENTED and messages.DECOUPLED.match(text):
        return ConfigMismatch(said)
    if status is StatusCode.INVALID_ARGUMENT or (
        status is None and messages.CALLERS_MISTAKE.search(text)
    ):
        if messages.SEQUENCE_NOT_STARTED.search(text):
            return SequenceUnknown(said)
        return (RefusedByTriton if messages.CALLERS_MISTAKE.search(text) else InvalidRequest)(said)
    if messages.PROCESS_GONE.search(text):
        return ProcessGone(f'a process of model "{model}" has died; restart Triton', detail=text)
    if messages.names_unknown_model(text, model) and not messages.IN_A_STEP.search(text):
        return ModelGone(said)
    if status in (StatusCode.UNAVAILABLE, None):
        if messages.NOT_ACCEPTED.match(text):
            return NotSent("Triton is shutting down; retry")
        if restricted := restriction(text):
            return NotSent(restricted)
        if messages.QUEUE_REFUSED.search(text):
            message = f'Triton\'s queue for model "{model}" is full ({said}); retry later'
            return Overloaded(message, reason="triton_queue")
        if messages.STOPPING.search(text):
            between_steps = messages.IN_A_STEP.search(text)
            return lost(text) if between_steps else Stopping("Triton is shutting down; retry")
    unsure = status in _INCONCLUSIVE
    if messages.BROKEN_STREAM.match(text) or (
        unsure and (not connected or messages.BROKEN_CONNECTION.search(text))
    ):
        return lost(text)
    return model_error(status, text, model)


def may_be_the_models_words(failure: GatewayError, text: str) -> bool:
    """A model that calls a service of its own can pass on "Connection refused" or the like."""
    return isinstance(failure, ReplicaLost | Stopping) and not messages.BROKEN_STREAM.match(text)


def model_error(status: StatusCode | None, text: str, model: str) -> ModelError:
    message = f'model "{model}" failed: {public_message(text)}'
    if status is None or status is StatusCode.INTERNAL:
        return Raised(message, detail=text)
    error = (MayStillRun if status in _INCONCLUSIVE else ModelError)(message, detail=text)
    error.model_status = status.name
    return error


def public_message(text: str) -> str:
    """Triton's error text as a caller may see it: without tracebacks or file paths."""
    text = messages.TRACEBACK.sub("", messages.WRAPPING.sub("", text[:8000]))
    return " ".join(_PATH.sub("<path>", text).split())[:1000]
