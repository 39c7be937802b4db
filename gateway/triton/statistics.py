"""Reads the statistics of all of one Triton's models, which also tells what models it has."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import grpc

from gateway.triton import messages

_INDEX_MAX_AGE = 3.0  # Triton lists its repositories anew for each index, even those in S3


class StatisticsReader:
    """One call is enough, except under --model-namespacing. There each model is asked by name."""

    def __init__(self, ask: Callable[..., Awaitable[Any]]) -> None:
        self.ambiguous: set[str] = set()  # names that several repositories hold
        self._ask = ask
        self._namespaced = False
        self._names: list[str] = []
        self._listed_at: float | None = None

    def forget(self) -> None:
        """Triton may have restarted, with other flags."""
        self._namespaced, self.ambiguous, self._listed_at = False, set(), None

    def expire_names(self) -> None:
        self._listed_at = None

    async def read(self) -> list[Any]:
        if not self._namespaced:
            try:
                return list((await self._ask("ModelStatistics")).model_stats)
            except grpc.aio.AioRpcError as error:
                if not messages.NAMESPACED.search(error.details() or ""):
                    raise
                self._namespaced = True
        if self._listed_at is None or monotonic() - self._listed_at > _INDEX_MAX_AGE:
            self._listed_at = monotonic()
            index = await self._ask("RepositoryIndex", ready=True)
            self._names = sorted({entry.name for entry in index.models})
            self.ambiguous &= {*self._names}
        return [
            each for found in await asyncio.gather(*map(self._of, self._names)) for each in found
        ]

    async def _of(self, name: str) -> list[Any]:
        try:
            stats = await self._ask("ModelStatistics", name=name)
        except grpc.aio.AioRpcError as error:
            if not messages.MODEL_NOT_LOADED.search(error.details() or ""):
                raise
            self.ambiguous.add(name)  # or it was just unloaded, which the next index will show
            return []
        self.ambiguous.discard(name)
        return list(stats.model_stats)
