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
    """There was no connection to send the request on."""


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


class SequenceUnknown(InvalidRequest):
    """This replica holds no state for the sequence."""


class MayStillRun(ModelError):
    """An error that does not show that Triton has finished with the request."""


class NeverAnswered(MayStillRun):
    """The gateway stopped waiting for Triton's answer."""


_INCONCLUSIVE = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)
_NO_CHOSEN_STATUS = (StatusCode.INTERNAL, StatusCode.UNKNOWN, None)

_PATH = re.compile(r"(?<![\w/])(?:/[\w.@+~-]+){2,}/?")


def lost(why: str) -> ReplicaLost:
    return ReplicaLost(
        "the connection to Triton broke after the request was sent, so it may have run; "
        "retry if that is safe",
        detail=why,
    )


def classify(status: StatusCode | None, text: str, model: str, connected: bool) -> GatewayError:
    """`status` is None for an error inside a stream."""
    said = public_message(text)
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
    kind = MayStillRun if unsure else Raised if status in _NO_CHOSEN_STATUS else ModelError
    return kind(f'model "{model}" failed: {said}', detail=text)


def public_message(text: str) -> str:
    """Triton's error text as a caller may see it: without tracebacks or file paths."""
    text = messages.TRACEBACK.sub("", messages.WRAPPING.sub("", text[:8000]))
    return " ".join(_PATH.sub("<path>", text).split())[:1000]
