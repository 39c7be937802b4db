"""The models that the replicas' repositories hold, loaded or not."""

import asyncio
from time import monotonic

from gateway.errors import GatewayError
from gateway.triton import control
from gateway.triton.cluster import Cluster
from gateway.triton.control import Index
from gateway.triton.replica import Replica

_MIN_GAP = 0.2  # each request for an unknown name asks for the index, so that needs a limit


class Repository:
    def __init__(self, cluster: Cluster) -> None:
        self.names: set[str] = set()
        self.indexes: dict[Replica, Index] = {}  # as they were last read
        self.read_at = 0.0  # when the last reading of them all began
        self.error: GatewayError | None = None  # why that gave none
        self._cluster = cluster
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        """For callers. Those that come together share one reading."""
        asked = monotonic()
        async with self._refreshing:
            if self.read_at < asked:
                await asyncio.sleep(self.read_at + _MIN_GAP - monotonic())
                await self.read()

    async def read(self) -> dict[Replica, Index]:
        """The index of each replica that answers. A slow one is asked only if all are slow."""
        began, live = monotonic(), self._cluster.live()
        asked = [each for each in live if not each.control_is_late] or live
        results = dict(zip(asked, await asyncio.gather(*map(_try, asked)), strict=True))
        found = {r: each for r, each in results.items() if not isinstance(each, GatewayError)}
        errors = [each for each in results.values() if isinstance(each, GatewayError)]
        self.error = errors[0] if errors and not found else None
        known = self.indexes | found
        self.indexes = {r: known[r] for r in self._cluster.replicas.values() if r in known}
        self.names, self.read_at = set().union(*self.indexes.values()), began
        return found


async def _try(replica: Replica) -> Index | GatewayError:
    try:
        return await control.read_index(replica)
    except GatewayError as error:
        return error
