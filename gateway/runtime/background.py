"""Tasks that outlive the request that began them."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Coroutine
from time import monotonic
from typing import Any, TypeVar

from gateway.runtime.supervised import Supervised

T = TypeVar("T")

_PAUSE_AFTER_FAILURE = 0.5
_TIMER_SLACK = 0.002  # uvloop's timers may be early


def until_next_tick(period: float) -> float:
    """The seconds until the clock shows a multiple of `period`.

    Waking up costs an idle process more than its timers' work does, so they all fire together.
    """
    now = monotonic()
    return math.ceil(now / period + 0.25) * period - now


async def wait_at_most(event: asyncio.Event, seconds: float) -> bool:
    """Returns whether the event came in time, and clears it."""
    due = monotonic() + seconds
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    await event.wait()
    timer.cancel()
    event.clear()
    return monotonic() < due - _TIMER_SLACK


class BackgroundTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def repeat(
        self,
        name: str,
        period: float,
        step: Callable[[], Awaitable[None] | None],
        wake: asyncio.Event | None = None,
    ) -> None:
        """Runs `step` every `period` seconds, or sooner when `wake` is set, even if it fails."""

        async def loop() -> None:
            supervised = Supervised(name)
            while True:
                if wake:
                    wake.clear()
                with supervised:
                    if running := step():
                        await running
                if supervised.in_a_row:
                    await asyncio.sleep(_PAUSE_AFTER_FAILURE)
                elif wake is None:
                    await asyncio.sleep(period and until_next_tick(period))
                else:
                    await wait_at_most(wake, until_next_tick(period))

        self.start(loop())

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        await cancel_all(self._tasks)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
