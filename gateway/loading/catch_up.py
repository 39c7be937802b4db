"""Makes every worker see a load or an unload, before it is reported as done."""

import asyncio
from time import monotonic

from gateway.runtime.locks import POLL_EVERY
from gateway.runtime.shared_numbers import MAX_WORKERS, Numbers
from gateway.triton.cluster import Cluster
from gateway.triton.replica import refresh

_LONGEST_WAIT = 2.0  # a worker that is this far behind has died or frozen


class CatchUp:
    def __init__(self, cluster: Cluster, numbers: Numbers) -> None:
        self._cluster = cluster
        self._changed_at = numbers.block(1, "models changed")
        self._seen_until = numbers.block(MAX_WORKERS, "models seen")
        self._row = numbers.row

    async def follow(self) -> None:
        """Each worker calls this several times a second."""
        now = monotonic()
        if self._changed_at[0] >= self._seen_until[self._row] > 0:
            await refresh(self._cluster.live())
        self._seen_until[self._row] = now

    async def everyone(self) -> None:
        began = self._changed_at[0] = monotonic()
        while monotonic() < began + _LONGEST_WAIT:
            if not any(began - _LONGEST_WAIT < at <= began for at in self._seen_until):
                return
            await asyncio.sleep(POLL_EVERY)
