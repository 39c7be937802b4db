"""A worker's requests that wait for a model to be loaded. The coordinator does the loading."""

import asyncio
import copy
from time import monotonic

from gateway.admission import refusals
from gateway.errors import GatewayError, Unavailable
from gateway.loading.published import LIST_MODELS, LOAD_ON_DEMAND, load_failure
from gateway.loading.use import LOOK_EVERY, Uses
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.link import Link


class LoadRequests:
    def __init__(self, link: Link, uses: Uses) -> None:
        self._link, self._uses = link, uses
        self._loads: dict[str, tuple[float, asyncio.Task[GatewayError | None]]] = {}
        self._listing = asyncio.Lock()
        self._listed_at = 0.0
        self._background = BackgroundTasks()

    async def close(self) -> None:
        await self._background.close()

    async def list_models(self) -> None:
        """Brings the board's listing up to date. Callers that come together share one call."""
        asked = monotonic()
        async with self._listing:
            if self._listed_at < asked:
                began = monotonic()
                await self._link.ask(LIST_MODELS)
                self._listed_at = began

    def failure(self, name: str) -> Unavailable | None:
        return load_failure(self._link.board, name, monotonic())

    def loading_for(self, name: str) -> float:
        """For how many seconds this worker has been waiting for the model."""
        return monotonic() - self._loads[name][0] if name in self._loads else 0.0

    async def wait_until_open(self, name: str) -> None:
        """A request that counted as work would hold up the unload that it has to wait for."""
        while self._uses[name].closed:
            await asyncio.sleep(LOOK_EVERY)

    async def load(self, name: str, max_waiting: int) -> None:
        """Returns once a replica has the model. The load goes on if the caller leaves."""
        if (waiting := self._uses[name].requests - 1) >= max_waiting:
            raise refusals.queue_full(name, waiting, where=" for its load")
        if name not in self._loads:
            if failure := self.failure(name):
                raise failure
            self._loads[name] = monotonic(), self._background.start(self._ask(name))
        if error := await asyncio.shield(self._loads[name][1]):
            raise copy.copy(error)

    async def _ask(self, name: str) -> GatewayError | None:
        try:
            await self._link.ask(LOAD_ON_DEMAND, name)
        except GatewayError as error:
            return error
        finally:
            del self._loads[name]
        return None
