"""One caller's request: its id, its deadline, and where its time goes."""

import asyncio
import enum
import math
from time import monotonic

from gateway.errors import DeadlineExceeded, GatewayError, SlowBody

_NEAR = 2.0  # a limit that is further off gets no timer yet: most calls end long before


class Priority(enum.IntEnum):
    """Lower is served first and shed last."""

    URGENT = 0  # probes, and steps of a sequence that has begun
    HIGH = 1
    NORMAL = 2
    LOW = 3


class RequestContext:
    _distant: set["RequestContext"]

    def __init__(self, request_id: str, timeout: float, max_timeout: float = math.inf) -> None:
        self.id = request_id
        self.arrived = monotonic()
        self.model = ""  # set only to a name that Triton has, as it becomes a label
        self.priority = Priority.NORMAL
        self.traceparent = ""
        self.sent = False
        self.stated = False
        self.timeout = min(timeout, max_timeout)
        self.deadline = self.arrived + self.timeout
        self.stalls_at = math.inf  # when an upload that brings nothing more has stalled
        self.interruption: GatewayError | None = None
        self.stages: list[tuple[str, float]] = [("upload", self.arrived)]
        self._max_timeout = max_timeout
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def state_timeout(self, timeout: float) -> None:
        """Of the timeouts that a caller states, the shortest wins; any beats a default."""
        self._set_timeout(min(timeout, self.timeout) if self.stated else timeout)
        self.stated = True

    def default_timeout(self, timeout: float) -> None:
        if not self.stated:
            self._set_timeout(timeout)

    def _set_timeout(self, timeout: float) -> None:
        self.timeout = min(timeout, self._max_timeout)
        self.deadline = self.arrived + self.timeout
        self.arm()

    def suspend(self) -> None:
        """A stream's deadline does not run while its caller is reading."""
        self.deadline = math.inf

    def renew(self) -> None:
        self.deadline = monotonic() + self.timeout
        self.arm()

    def enter(self, stage: str) -> None:
        # A split batch passes through queue and triton for each of its pieces.
        if len(self.stages) < 64 or stage == "encode":
            self.stages.append((stage, monotonic()))

    def spent(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        end = monotonic()
        for stage, start in reversed(self.stages):
            totals[stage] = totals.get(stage, 0.0) + end - start
            end = start
        return totals

    def check(self) -> None:
        """Raises if nobody waits for the answer, even if the loop has yet to notice."""
        if self.interruption:
            raise self.interruption
        if monotonic() >= self.deadline:
            raise self.expired()

    def expired(self) -> DeadlineExceeded:
        spent = self.spent()
        stages = ("upload", "decode", "queue", "triton", "encode")
        where = ", ".join(f"{name} {spent[name] * 1000:.0f} ms" for name in stages if name in spent)
        cure = (
            "that is the most that max_timeout_ms allows"
            if self.timeout == self._max_timeout
            else "allow more with the X-Timeout-Ms header or timeout_ms"
        )
        return DeadlineExceeded(
            f"the deadline of {self.timeout * 1000:.10g} ms passed ({where}); {cure}"
        )

    def watch(self, distant: set["RequestContext"]) -> None:
        """From now on, an interruption cancels the current task.

        `distant` holds calls without a timer; `arm` must be called on each once a second or more.
        """
        self._task, self._distant = asyncio.current_task(), distant
        self.arm()

    def unwatch(self) -> None:
        self._task = None
        self._distant.discard(self)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def interrupt(self, error: GatewayError) -> None:
        if self._task and not self.interruption:
            self.interruption = error
            if self._task is not asyncio.current_task():  # which finds out through `check`
                self._task.cancel()

    def arm(self) -> None:
        """One timer serves both limits. It is moved only earlier; if early, it sets itself anew."""
        when = min(self.deadline, self.stalls_at)
        if not self._task or when >= self._timer_at:
            return
        delay = when - monotonic()
        if delay > _NEAR:
            self._distant.add(self)
            return
        if self._timer:
            self._timer.cancel()
        self._timer_at = when
        self._timer = self._task.get_loop().call_later(max(delay, 0.001), self._on_timer)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        now = monotonic()
        if now >= self.deadline:
            self.interrupt(self.expired())
        elif now >= self.stalls_at:
            message = "the upload stalled (limits.upload_timeout_ms); send the body without pauses"
            self.interrupt(SlowBody(message))
        else:
            self.arm()
