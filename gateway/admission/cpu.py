"""Refuses requests that would miss their deadline while waiting for the gateway's own CPU."""

from collections import deque

from gateway.errors import Overloaded
from gateway.runtime.executor import INLINE_BYTES, CpuExecutor

_TIMER_NOISE = 0.005
_MARGIN = 1.3
_LOOP_TURNS = 4  # about how many times a request waits for the event loop


class CpuLoad:
    def __init__(self) -> None:
        # Each stage has its own executor, so that finished answers do not wait behind new requests.
        self.parsing, self.decoding, self.encoding = CpuExecutor(), CpuExecutor(), CpuExecutor()
        self.last_encode_work: dict[str, int] = {}  # of each model's last JSON reply
        self._lags: deque[float] = deque([0.0], maxlen=3)
        self._wait = 0.0

    def record_lag(self, seconds: float) -> None:
        self._lags.append(seconds)
        lasting = min(self._lags)  # one stall is not an overload
        self._wait = _LOOP_TURNS * lasting if lasting > _TIMER_NOISE else 0.0

    def wait(self) -> float:
        """The seconds that a request now loses to a late event loop."""
        return self._wait

    def refuse_if_hopeless(self, left: float, decode_work: int = 0, encode_work: int = 0) -> None:
        """Raises if this much work would wait for longer than the `left` seconds."""
        wait = self._wait
        if decode_work + encode_work >= INLINE_BYTES:
            backlog = self.parsing.backlog(decode_work) + self.decoding.backlog(decode_work)
            wait += _MARGIN * (backlog + self.encoding.backlog(encode_work))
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
