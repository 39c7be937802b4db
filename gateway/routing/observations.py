"""What requests have shown about one version of a model on one replica."""

import math
from dataclasses import dataclass, fields

import orjson

from gateway.errors import GatewayError, ModelError, Overloaded
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton.failures import ProcessGone, public_message

_SHORT_TIMEOUT = 1.0  # a caller with less time than this would notice a pause for a probe
_NO_SIZE = 2**62


@dataclass(slots=True)
class Observations:
    """Each worker keeps its own. Times are those of the monotonic clock, which they all share."""

    # Requests that are inside Triton now.
    waiting_since: float | None = None  # when the oldest, or a probe, began to wait for Triton
    last_deadline: float = 0.0  # the latest of their deadlines
    inside: int = 0  # those of callers

    # Any request, probes included.
    responded_at: float = 0.0
    rejected_at: float = 0.0  # Triton's queue refused a request, or one was cancelled unanswered
    process_gone_at: float = 0.0

    # Callers' requests only.
    served: int = 0
    served_at: float = 0.0
    failed: int = 0
    failed_at: float = 0.0
    error: str = ""  # of the last that failed. It may quote any caller's input
    hurried_at: float = 0.0  # when one with a short timeout was last served
    # The shapes, as JSON, of the smallest one that was served. Its values are never kept.
    shapes: str = ""
    shapes_size: int = _NO_SIZE
    ejected_until: float = 0.0

    def record_served(self, model: Model, request: Request, timeout: float, now: float) -> None:
        self.served, self.served_at = self.served + 1, now
        if timeout < _SHORT_TIMEOUT:
            self.hurried_at = now
        if 0 < request.size // request.rows < self.shapes_size:
            dims = {t.name: t.shape[model.inputs[t.name].batched :] for t in request.inputs}
            self.shapes = orjson.dumps(dims, option=orjson.OPT_SORT_KEYS).decode()
            self.shapes_size = request.size // request.rows

    def record_failure(self, error: GatewayError, now: float, uncounted: bool) -> None:
        if isinstance(error, ProcessGone):
            self.process_gone_at = now
        elif isinstance(error, Overloaded):
            self.rejected_at = now
        if isinstance(error, ModelError) and not uncounted:
            self.failed, self.failed_at = self.failed + 1, now
            self.error = public_message(error.detail) if error.shared else error.message

    def add(self, other: "Observations") -> None:
        """Merges another worker's into these."""
        if (other.waiting_since or math.inf) < (self.waiting_since or math.inf):
            self.waiting_since = other.waiting_since
        if other.failed_at > self.failed_at:
            self.error = other.error
        if other.shapes_size < self.shapes_size:
            self.shapes, self.shapes_size = other.shapes, other.shapes_size
        self.inside += other.inside
        self.served += other.served
        self.failed += other.failed
        for name in _TIMES:
            setattr(self, name, max(getattr(self, name), getattr(other, name)))


_TIMES = [field.name for field in fields(Observations) if field.type is float]
