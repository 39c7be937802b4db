"""Turns Triton's errors into the gateway's.

A model may give its own errors any status, so what happened is told by the message as well.
"""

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


class NotSent(Unavailable):
    """There was no connection to send it on."""


class Stopping(Unavailable):
    """Triton is shutting down."""


class ModelGone(NotFound):
    """This replica no longer has the model."""


class ProcessGone(ModelError):
    """One of the model's processes has died."""


class SequenceUnknown(InvalidRequest):
    """This replica holds no state for the sequence."""


class MayStillRun(ModelError):
    """An error that does not show that Triton has finished with the request."""


class NeverAnswered(MayStillRun):
    """The gateway gave up on it."""


_BROKEN_CONNECTION = re.compile(
    r"Socket closed|Connection (reset|refused|timed out)|Broken pipe|(recv|send)msg|GOAWAY"
    r"|failed to connect|Cancelling all calls|End of TCP stream|ping timeout|keepalive"
    r"|[Ee]ndpoint (closing|shutdown)|Channel is closed|transport closed|^CANCELLED$"
)
# The last has come from gRPC, in place of a status, when Triton was killed during a stream.
_BROKEN_STREAM = re.compile(r"^(Stream removed|Received RST_STREAM|Internal error from Core)")
_MISTAKE = re.compile(
    r"unexpected shape|batch-size must be|must specify (the START|a non-zero)|invalid value type"
    r"|unexpected inference (in|out)put|expected \d+ inputs|correlation ID"
)
_INCONCLUSIVE = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)

_WRAPPING = re.compile(
    r"\[request id: .*?\] "
    r"|Failed to process the request\(s\) for model (instance )?'.*?', message: "
)
_TRACEBACK = re.compile(r"\n+At:\n.*|Traceback \(most recent call last\):(\n [^\n]*)*", re.DOTALL)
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
    if status is StatusCode.INVALID_ARGUMENT or (status is None and _MISTAKE.search(text)):
        unknown = "must specify the START flag" in text
        return SequenceUnknown(said) if unknown else InvalidRequest(said)
    if re.search(r"Stub process '.*?' is not healthy", text):
        return ProcessGone(f'a process of model "{model}" has died; restart Triton', detail=text)
    if f"Request for unknown model: '{model}'" in text and "in ensemble" not in text:
        return ModelGone(said)
    if status in (StatusCode.UNAVAILABLE, None):
        if "Exceeds maximum queue size" in text or "Request timeout expired" in text:
            message = f'Triton\'s queue for model "{model}" is full ({said}); retry later'
            return Overloaded(message, reason="triton_queue")
        if re.search(r"Server (is stopping|not ready|exiting)", text):
            between_steps = "in ensemble" in text
            return lost(text) if between_steps else Stopping("Triton is shutting down; retry")
    unsure = status in _INCONCLUSIVE
    if _BROKEN_STREAM.match(text) or (
        unsure and (not connected or _BROKEN_CONNECTION.search(text))
    ):
        return lost(text)
    return (MayStillRun if unsure else ModelError)(f'model "{model}" failed: {said}', detail=text)


def public_message(text: str) -> str:
    """Without traceback or file paths."""
    text = _TRACEBACK.sub("", _WRAPPING.sub("", text[:8000]))
    return " ".join(_PATH.sub("<path>", text).split())[:1000]
