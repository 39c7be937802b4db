"""The gateway's own CPU, as one more thing that a request waits for."""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar, TypeVarTuple

from gateway.errors import Overloaded
from gateway.protocol.abandon import abandoned

T = TypeVar("T")
Args = TypeVarTuple("Args")

ON_THE_LOOP_BYTES = 128 * 1024
_THREADS = 2  # they share one interpreter; the second is so that a huge job blocks nobody
_TIMER_NOISE = 0.005
_MARGIN = 1.3
_LOOP_TURNS = 4  # about how often a request waits for the event loop


class Workshop:
    """Runs large jobs off the event loop, and knows how long its backlog will take."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        # Jobs wait here and not in the executor, which would keep a cancelled one's body.
        self._free = asyncio.Semaphore(_THREADS)
        self._bytes = 0
        self._seconds_per_byte: deque[float] = deque(maxlen=5)

    async def run(self, work: int, job: Callable[[*Args], T], *arguments: *Args) -> T:
        """`work` is the size of the job, in bytes of JSON."""
        if work < ON_THE_LOOP_BYTES:
            return job(*arguments)
        self._bytes += work
        flag = threading.Event()
        try:
            await self._free.acquire()
            loop, began = asyncio.get_running_loop(), monotonic()
            running = self._threads.submit(_flagged, flag, functools.partial(job, *arguments))
            running.add_done_callback(lambda _: loop.call_soon_threadsafe(self._free.release))
            result = await asyncio.wrap_future(running)
            self._seconds_per_byte.append((monotonic() - began) / work)
            return result
        finally:
            flag.set()
            self._bytes -= work

    def backlog(self, work: int) -> float:
        if work < ON_THE_LOOP_BYTES or not self._free.locked() or not self._seconds_per_byte:
            return 0.0
        rates = sorted(self._seconds_per_byte)
        return (self._bytes / _THREADS + work) * rates[len(rates) // 2]

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def _flagged(flag: threading.Event, job: Callable[[], T]) -> T:
    abandoned.set(flag)
    return job()


class Cpu:
    def __init__(self) -> None:
        # Apart, so that finished answers do not queue behind new requests.
        self.parsing, self.decoding, self.encoding = Workshop(), Workshop(), Workshop()
        self._lags: deque[float] = deque([0.0], maxlen=3)
        self._wait = 0.0

    def record_lag(self, seconds: float) -> None:
        self._lags.append(seconds)
        lasting = min(self._lags)  # one stall is not an overload
        self._wait = _LOOP_TURNS * lasting if lasting > _TIMER_NOISE else 0.0

    def wait(self) -> float:
        return self._wait

    def screen(self, left: float, decode_work: int = 0, encode_work: int = 0) -> None:
        wait = self._wait
        if decode_work + encode_work >= ON_THE_LOOP_BYTES:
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
        for workshop in (self.parsing, self.decoding, self.encoding):
            workshop.close()
