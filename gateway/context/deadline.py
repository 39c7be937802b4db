"""Ends a request's task when its time is up, its upload stalls or its caller leaves."""

import asyncio
import math
from time import monotonic

from gateway.config.settings import Settings
from gateway.context.progress import Progress
from gateway.errors import DeadlineExceeded, GatewayError, SlowBody

_NEAR = 2.0  # seconds; a later deadline gets no timer yet, since most requests end long before it
_STAGES = ("upload", "decode", "load", "queue", "triton", "encode")


class Deadline:
    is_stated = False
    interruption: GatewayError | None = None
    _covers_stream = False  # and not only the wait for each response
    _stalls_at = math.inf
    _far: set["Deadline"]
    _task: asyncio.Task[object] | None = None
    _timer: asyncio.TimerHandle | None = None
    _timer_at = math.inf

    def __init__(self, progress: Progress, settings: Settings) -> None:
        self._progress, self._longest = progress, settings.max_timeout_ms / 1000
        self.timeout = min(settings.timeout_ms / 1000, self._longest)
        self.at = progress.arrived + self.timeout

    def left(self) -> float:
        return self.at - monotonic()

    def state(self, timeout: float) -> None:
        """A caller's timeout replaces any default. If it states several, the shortest counts."""
        self._set_timeout(min(timeout, self.timeout) if self.is_stated else timeout)
        self.is_stated = True

    def default_to(self, timeout: float) -> None:
        if not self.is_stated:
            self._set_timeout(timeout)

    def _set_timeout(self, timeout: float) -> None:
        self.timeout = min(timeout, self._longest)
        self.at = self._progress.arrived + self.timeout
        self.set_timer()

    def expect_upload_within(self, seconds: float) -> None:
        """The upload has stalled unless this is called again in that time. inf: it has ended."""
        self._stalls_at = monotonic() + seconds
        self.set_timer()

    def cover_stream(self) -> None:
        self._covers_stream = True

    def suspend(self) -> None:
        """A stream's deadline does not run while its caller is reading a response."""
        if not self._covers_stream:
            self.at = math.inf

    def renew(self) -> None:
        if not self._covers_stream:
            self.at = monotonic() + self.timeout
            self.set_timer()

    def check(self) -> None:
        """Raises if the caller has left or the deadline has passed, even before the timer fires."""
        if self.interruption:
            raise self.interruption
        if monotonic() >= self.at:
            raise self.expired()

    def expired(self) -> DeadlineExceeded:
        spent = self._progress.spent()
        where = ", ".join(f"{s} {spent[s] * 1000:.0f} ms" for s in _STAGES if s in spent)
        advice = (
            "that is the most that max_timeout_ms allows"
            if self.timeout == self._longest
            else "allow more with the X-Timeout-Ms header or timeout_ms"
        )
        return DeadlineExceeded(
            f"the deadline of {self.timeout * 1000:.10g} ms passed ({where}); {advice}"
        )

    def start(self, far: set["Deadline"]) -> None:
        """From now until `stop`, the deadline or a hang-up cancels the current task.

        One that has no timer yet is kept in `far`. The owner of that set must call `set_timer` on
        each member at least once a second.
        """
        self._task, self._far = asyncio.current_task(), far
        self.set_timer()

    def stop(self) -> None:
        self._task = None
        self._far.discard(self)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def interrupt(self, error: GatewayError) -> None:
        """Ends the request with this error. The request's own task sees it at its next `check`."""
        if self._task and not self.interruption:
            self.interruption = error
            if self._task is not asyncio.current_task():
                self._task.cancel()

    def set_timer(self) -> None:
        """One timer serves both the deadline and the upload.

        When either moves later, the timer stays as it is. It then fires early and is set again.
        """
        when = min(self.at, self._stalls_at)
        if not self._task or when >= self._timer_at:
            return
        delay = when - monotonic()
        if delay > _NEAR:
            self._far.add(self)
            return
        if self._timer:
            self._timer.cancel()
        self._timer_at = when
        self._timer = self._task.get_loop().call_later(max(delay, 0.001), self._on_timer)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        now = monotonic()
        if now >= self.at:
            self.interrupt(self.expired())
        elif now >= self._stalls_at:
            message = "the upload stalled (limits.upload_timeout_ms); send the body without pauses"
            self.interrupt(SlowBody(message))
        else:
            self.set_timer()
