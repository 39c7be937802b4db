"""Tasks that outlive the request that began them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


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

        async def loop(wake: asyncio.Event) -> None:
            while True:
                wake.clear()
                try:
                    await step()
                except Exception:
                    logging.getLogger("gateway").exception("a background step failed")
                    await asyncio.sleep(1)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(period):
                        await wake.wait()

        self.start(loop(wake or asyncio.Event()))

    async def close(self) -> None:
        await cancel_all(self._tasks)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
