"""Locks that hold over all of a gateway's workers. The kernel frees those of one that dies."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator
from pathlib import Path

POLL_EVERY = 0.01


@contextlib.asynccontextmanager
async def file_lock(path: Path) -> AsyncIterator[None]:
    fd = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        while not try_flock(fd):
            await asyncio.sleep(POLL_EVERY)
        yield
    finally:
        os.close(fd)


def try_flock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class FairLock:
    """A worker's own tasks get it in order, and workers take turns."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._own = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        async with self._own, contextlib.AsyncExitStack() as stack:
            # Whoever holds this file is next. So a worker cannot take the lock straight back.
            async with file_lock(self._path.with_suffix(".next")):
                await stack.enter_async_context(file_lock(self._path))
            yield
