"""The models that the replicas' repositories hold, loaded or not."""

import asyncio
from time import monotonic

from gateway.errors import GatewayError
from gateway.loading.published import LISTED, LISTING, Listing
from gateway.runtime.board import Board
from gateway.triton import control
from gateway.triton.control import Index
from gateway.triton.discovery import PolledCluster
from gateway.triton.poller import PolledReplica

_MIN_GAP = 0.2  # each request for an unknown name asks for the index, so that needs a limit


class Repository:
    def __init__(self, cluster: PolledCluster, board: Board) -> None:
        self.read_at = 0.0  # when the last reading of them all began
        self.error: GatewayError | None = None  # why that gave none
        self._cluster, self._board = cluster, board
        self._refreshing = asyncio.Lock()

    @property
    def names(self) -> frozenset[str]:
        return self._board.get(LISTING).names

    async def refresh(self) -> None:
        """For callers. Those that come together share one reading."""
        asked = monotonic()
        async with self._refreshing:
            if self.read_at < asked:
                await asyncio.sleep(self.read_at + _MIN_GAP - monotonic())
                await self.read()

    async def read(self) -> dict[PolledReplica, Index]:
        """The index of each replica that answers. A slow one is asked only if all are slow."""
        began, live, board = monotonic(), self._cluster.live(), self._board
        asked = [each for each in live if not each.control_is_late] or live
        results = dict(zip(asked, await asyncio.gather(*map(_try, asked)), strict=True))
        found = {r: each for r, each in results.items() if not isinstance(each, GatewayError)}
        errors = [each for each in results.values() if isinstance(each, GatewayError)]
        self.error, self.read_at = errors[0] if errors and not found else None, began
        known = {**board[LISTED], **{r.address: frozenset(index) for r, index in found.items()}}
        board.put_all(LISTED, {at: known[at] for at in self._cluster.replicas if at in known})
        names = frozenset[str]().union(*board[LISTED].values())
        board.set(LISTING, Listing(names, self.error.message if self.error else ""))
        return found


async def _try(replica: PolledReplica) -> Index | GatewayError:
    try:
        return await control.read_index(replica)
    except GatewayError as error:
        return error
