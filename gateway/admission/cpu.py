"""Refuses requests that would miss their deadline while waiting for the gateway's own CPU.

A large request is parsed, decoded and encoded, and waits its turn for each. It is judged by the
work that is ahead of it, so one that was let in is not refused for those that came later.
"""

import enum
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic

from gateway.errors import Overloaded
from gateway.runtime.executor import INLINE_BYTES, MAX_LOOP_BYTES, CpuExecutor

_TIMER_NOISE = 0.005
_MARGIN = 1.3  # only before the upload, when a refusal wastes nothing
_LOOP_TURNS = 4  # about how many times a request waits for the event loop


class Stage(enum.Enum):
    """What a request is about to begin."""

    UPLOAD = enum.auto()
    PARSE = enum.auto()
    DECODE = enum.auto()


class CpuLoad:
    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        # Each stage has its own executor, so that finished answers do not wait behind new requests.
        self.parsing, self.decoding, self.encoding = (CpuExecutor(clock) for _ in range(3))
        self.last_encode_work: dict[str, int] = {}  # of each model's last JSON reply
        self._in_triton: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=15))
        self._lags: deque[float] = deque([0.0], maxlen=3)
        self._wait = 0.0
        # The work in bodies that were let in and are still arriving, by request: those of this
        # tenth of a second, and of the last. An older one is a slow upload, and holds nobody up.
        self._arriving: tuple[dict[object, int], dict[object, int]] = {}, {}

    def expect_body(self, request: object, work: int) -> None:
        """Without this, a burst would be let in whole before any of it showed in a backlog."""
        if work <= MAX_LOOP_BYTES:
            self._arriving[0][request] = work

    def forget_body(self, request: object) -> None:
        for bodies in self._arriving:
            bodies.pop(request, None)

    def record_answer(self, model: str, seconds: float) -> None:
        """How long a large request was in Triton. A backlog must leave that much of a deadline."""
        self._in_triton[model].append(seconds)

    def record_lag(self, seconds: float) -> None:
        """Call it ten times a second."""
        self._arriving = {}, self._arriving[0]
        self._lags.append(seconds)
        lasting = min(self._lags)  # one stall is not an overload
        self._wait = _LOOP_TURNS * lasting if lasting > _TIMER_NOISE else 0.0

    def wait(self) -> float:
        """The seconds that a request now loses to a late event loop."""
        return self._wait

    def refuse_if_hopeless(
        self, model: str, stage: Stage, left: float, decode_work: int = 0, encode_work: int = 0
    ) -> None:
        """Raises if this much work would wait for longer than the `left` seconds."""
        wait = self._wait
        if decode_work + encode_work >= INLINE_BYTES:
            coming = sum(map(sum, map(dict.values, self._arriving))) if stage is Stage.UPLOAD else 0
            parsing = self.parsing.backlog(decode_work, coming)
            later = self.decoding.backlog(decode_work) + self.encoding.backlog(encode_work)
            if parsing or later:  # an idle CPU refuses nobody, whatever Triton's times have been
                ahead = later if stage is Stage.DECODE else parsing + later
                wait += ahead * (_MARGIN if stage is Stage.UPLOAD else 1)
                wait += statistics.median(self._in_triton[model] or [0.0])
        if wait > left > 0:
            raise Overloaded(
                f"the gateway's CPU is overloaded: it would take about {wait * 1000:.0f} ms, and "
                f"the deadline leaves {left * 1000:.0f} ms; retry later, or allow more with "
                "X-Timeout-Ms",
                reason="cpu",
                retry_after=wait,
            )

    def close(self) -> None:
        for executor in (self.parsing, self.decoding, self.encoding):
            executor.close()
