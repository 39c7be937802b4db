"""A store in a folder: one file for each document, replaced whole under a lock."""

import asyncio
import fcntl
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from gateway.store.backend import StoreAway

T = TypeVar("T")


class FolderBackend:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._made = False
        self._thread = ThreadPoolExecutor(1, "store")  # a disk that hangs holds up no other work

    async def get(self, name: str) -> tuple[bytes, float]:
        return await self._run(partial(self._read, name)), time.time()

    async def swap(self, name: str, old: bytes, new: bytes, durable: bool) -> bool:
        return await self._run(partial(self._swap, name, old, new, durable))

    async def close(self) -> None:
        self._thread.shutdown(wait=False)

    def describe(self, name: str) -> str:
        return f"the file {self._folder / name}.json"

    async def _run(self, job: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, job)
        except OSError as error:
            raise StoreAway(f"{error.filename or self._folder}: {error.strerror}") from None

    def _read(self, name: str) -> bytes:
        if not self._made:  # only once: a folder that goes later is a lost volume, not an empty one
            self._folder.mkdir(parents=True, exist_ok=True)
            self._made = True
        try:
            return (self._folder / f"{name}.json").read_bytes()
        except FileNotFoundError:
            self._folder.stat()
            return b""

    def _swap(self, name: str, old: bytes, new: bytes, durable: bool) -> bool:
        with open(self._folder / f".{name}.lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            if self._read(name) != old:
                return False
            draft = self._folder / f".{name}.new"
            draft.write_bytes(new)
            if durable:
                _sync(draft)
            draft.replace(self._folder / f"{name}.json")
        if durable:
            _sync(self._folder)
        return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
