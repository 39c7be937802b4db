"""Limits how often refused requests make the gateway read a model's config again."""

import asyncio
from collections.abc import Callable, Coroutine

from gateway.runtime.background import cancel_all

_GAP = 0.1  # seconds between the checks of one model, on average
_BURST = 3


class ConfigChecks:
    def __init__(
        self, check: Callable[[str], Coroutine[None, None, None]], clock: Callable[[], float]
    ) -> None:
        self._check = check
        self._clock = clock
        self._running: dict[str, asyncio.Task[None]] = {}
        self._paid_until: dict[str, float] = {}

    def start(self, name: str) -> asyncio.Task[None] | None:
        """The model's running check, or a new one. None if it has just had too many."""
        if name not in self._running:
            now = self._clock()
            paid_until = max(self._paid_until.get(name, now), now) + _GAP
            if paid_until > now + _BURST * _GAP:
                return None
            self._paid_until = {n: at for n, at in self._paid_until.items() if at > now}
            self._paid_until[name] = paid_until
            self._running[name] = asyncio.create_task(self._run(name))
        return self._running[name]

    async def _run(self, name: str) -> None:
        try:
            await self._check(name)
        finally:
            del self._running[name]

    async def close(self) -> None:
        await cancel_all(list(self._running.values()))
