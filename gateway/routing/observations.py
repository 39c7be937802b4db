"""What requests have lately shown about one model on one replica."""

from dataclasses import dataclass

from gateway.errors import GatewayError, ModelError, Overloaded
from gateway.triton.failures import ProcessGone


@dataclass(slots=True)
class Observations:
    """Times are those of the monotonic clock, which all workers share."""

    waiting_since: float | None = None  # when the oldest request began to wait for Triton
    busy: bool = False  # callers' requests are inside Triton
    last_deadline: float = 0.0  # the latest deadline among those requests
    succeeded_at: float = 0.0
    errored_at: float = 0.0
    rejected_at: float = 0.0  # Triton's queue refused a request, or one was cancelled unanswered
    process_gone_at: float = 0.0

    def record_failure(self, error: GatewayError, now: float) -> None:
        if isinstance(error, ProcessGone):
            self.process_gone_at = now
        elif isinstance(error, ModelError):
            self.errored_at = now
        elif isinstance(error, Overloaded):
            self.rejected_at = now

    def merged(self, other: "Observations") -> "Observations":
        waiting = [at for at in (self.waiting_since, other.waiting_since) if at is not None]
        return Observations(
            min(waiting, default=None),
            self.busy or other.busy,
            max(self.last_deadline, other.last_deadline),
            max(self.succeeded_at, other.succeeded_at),
            max(self.errored_at, other.errored_at),
            max(self.rejected_at, other.rejected_at),
            max(self.process_gone_at, other.process_gone_at),
        )
