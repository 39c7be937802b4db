"""Runs work on a disk that may hang."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def on_disk(work: Callable[[], T]) -> asyncio.Future[T]:
    """In a thread of its own: an executor's would hold up other work, and the process's exit."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="capture", daemon=True).start()
    return asyncio.wrap_future(future)
