"""One caller's request: its settings, its deadline, its bytes, and where its time goes."""

import asyncio
import math
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any

from gateway.admission.budget import ByteBudget, ByteClaim
from gateway.admission.entry import Priority
from gateway.admission.replies import ReplyForecast
from gateway.config.settings import Settings
from gateway.errors import DeadlineExceeded, GatewayError, SlowBody
from gateway.runtime.fifo import Position
from gateway.tenants.tenant import NOBODY
from gateway.triton.restrictions import FULL_ACCESS

_NEAR = 2.0  # seconds; a later deadline gets no timer yet, since most requests end long before it
_STAGES = ("upload", "decode", "load", "queue", "triton", "encode")


class RequestContext:
    """A front end makes one for each request. Every step of the pipeline reads and adds to it."""

    _far_deadlines: set["RequestContext"]
    access = FULL_ACCESS  # unless Triton restricts calls, and no keys are set

    def __init__(self, request_id: str, settings: Settings, budget: ByteBudget) -> None:
        self.id = request_id
        self.settings = settings  # the one snapshot that this request sees
        self.claim = ByteClaim(budget, settings.limits)
        self.forecast: ReplyForecast | None = None  # of its reply's size
        self.arrived = monotonic()

        # What the caller sent.
        self.authorization = b""
        self.priority = Priority.NORMAL
        self.peer: Hashable = None  # the same for all requests of one connection
        self.routing_key = b""  # keeps a caller on one target of an alias
        self.may_split = False  # its rows are separate items
        self.asked = "", ""  # the name and the version
        self.traceparent = ""
        self.sampled = False  # its traceparent asks for a trace
        self.timeout_is_stated = False

        # What the pipeline has found out.
        self.tenant = NOBODY
        self.model_name = ""  # becomes a metric label, so it is only ever a name that Triton has
        self.version = ""  # empty for the latest
        self.model_version = ""  # the one that it goes to, or that ran
        self.tried_targets: tuple[tuple[str, str], ...] = ()  # those that could not take it
        self.sent = False  # some attempt has reached Triton
        self.in_pieces = False  # it is sent as several calls
        self.callers = 1  # more only for a merged call
        self.rows_by_tenant: dict[str, int] | None = None  # likewise
        self.sequence_ids: tuple[int | str, int | str] | None = None  # as given, and in Triton
        self.answered = False  # and some attempt has had a response
        self.position: Position | None = None  # among the steps that must stay in order
        self.on_release: Callable[[], None] | None = None  # set while it keeps a model loaded
        self.span: Any = None
        self.stages: list[tuple[str, float]] = [("upload", self.arrived)]  # each with its start
        self.seconds_by_stage: dict[str, float] = {}  # filled in by `stop`

        self.timeout = min(settings.timeout_ms, settings.max_timeout_ms) / 1000
        self.deadline = self.arrived + self.timeout
        self.deadline_covers_stream = False  # and not only the wait for each response
        self.stalls_at = math.inf  # the upload has stalled if it makes no progress by then
        self.interruption: GatewayError | None = None
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def state_timeout(self, timeout: float) -> None:
        """A caller's timeout replaces any default. If it states several, the shortest counts."""
        self._set_timeout(min(timeout, self.timeout) if self.timeout_is_stated else timeout)
        self.timeout_is_stated = True

    def default_timeout(self, timeout: float) -> None:
        if not self.timeout_is_stated:
            self._set_timeout(timeout)

    def _set_timeout(self, timeout: float) -> None:
        self.timeout = min(timeout, self.settings.max_timeout_ms / 1000)
        self.deadline = self.arrived + self.timeout
        self.set_timer()

    def suspend_deadline(self) -> None:
        """A stream's deadline does not run while its caller is reading a response."""
        if not self.deadline_covers_stream:
            self.deadline = math.inf

    def renew_deadline(self) -> None:
        if not self.deadline_covers_stream:
            self.deadline = monotonic() + self.timeout
            self.set_timer()

    def enter(self, stage: str) -> None:
        # The list needs a limit, because each piece of a split batch enters queue and triton.
        if len(self.stages) < 64 or stage == "encode":
            self.stages.append((stage, monotonic()))

    def leave_position(self) -> None:
        if self.position:
            self.position.leave()
            self.position = None

    def release_model(self) -> None:
        if self.on_release:
            self.on_release()
            self.on_release = None

    def spent(self) -> dict[str, float]:
        """The seconds in each stage so far."""
        totals: dict[str, float] = {}
        end = monotonic()
        for stage, start in reversed(self.stages):
            totals[stage] = totals.get(stage, 0.0) + end - start
            end = start
        return totals

    def check(self) -> None:
        """Raises if the caller has left or the deadline has passed, even before the timer fires."""
        if self.interruption:
            raise self.interruption
        if monotonic() >= self.deadline:
            raise self._expired()

    def _expired(self) -> DeadlineExceeded:
        spent = self.spent()
        where = ", ".join(f"{s} {spent[s] * 1000:.0f} ms" for s in _STAGES if s in spent)
        advice = (
            "that is the most that max_timeout_ms allows"
            if self.timeout == self.settings.max_timeout_ms / 1000
            else "allow more with the X-Timeout-Ms header or timeout_ms"
        )
        return DeadlineExceeded(
            f"the deadline of {self.timeout * 1000:.10g} ms passed ({where}); {advice}"
        )

    def start(self, far_deadlines: set["RequestContext"]) -> None:
        """From now until `stop`, the deadline or a hang-up cancels the current task.

        A context that has no timer yet is kept in `far_deadlines`. The owner of that set must call
        `set_timer` on each member at least once a second.
        """
        self._task, self._far_deadlines = asyncio.current_task(), far_deadlines
        self.set_timer()

    def stop(self) -> None:
        self.seconds_by_stage = self.spent()
        self._task = None
        if self.position:
            self.leave_position()
        if self.on_release:
            self.release_model()
        self._far_deadlines.discard(self)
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
        """One timer serves both the deadline and `stalls_at`.

        When either moves later, the timer stays as it is. It then fires early and is set again.
        """
        when = min(self.deadline, self.stalls_at)
        if not self._task or when >= self._timer_at:
            return
        delay = when - monotonic()
        if delay > _NEAR:
            self._far_deadlines.add(self)
            return
        if self._timer:
            self._timer.cancel()
        self._timer_at = when
        self._timer = self._task.get_loop().call_later(max(delay, 0.001), self._on_timer)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        now = monotonic()
        if now >= self.deadline:
            self.interrupt(self._expired())
        elif now >= self.stalls_at:
            message = "the upload stalled (limits.upload_timeout_ms); send the body without pauses"
            self.interrupt(SlowBody(message))
        else:
            self.set_timer()
