"""Tasks that outlive the request that began them."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Coroutine
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")


def until_next_tick(period: float) -> float:
    """The seconds until the clock shows a multiple of `period`.

    Waking up costs an idle process more than its timers' work does, so they all fire together.
    """
    now = monotonic()
    return math.ceil(now / period + 0.25) * period - now


class BackgroundTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def repeat(
        self, period: float, step: Callable[[], Awaitable[None]], wake: asyncio.Event | None = None
    ) -> None:
        """Runs `step` every `period` seconds, or sooner when `wake` is set.

        An exception is logged and the loop goes on, so that one failure cannot end health checks.
        """

        async def loop() -> None:
            while True:
                if wake:
                    wake.clear()
                try:
                    await step()
                except Exception:
                    logging.getLogger("gateway").exception("a background step failed")
                    await asyncio.sleep(1)
                if wake is None:
                    await asyncio.sleep(until_next_tick(period))
                    continue
                timer = asyncio.get_running_loop().call_later(until_next_tick(period), wake.set)
                await wake.wait()
                timer.cancel()

        self.start(loop())

    async def close(self) -> None:
        await cancel_all(self._tasks)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
