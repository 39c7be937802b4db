"""Decides whose job gets the next of a few slots, such as threads."""

import asyncio
import bisect
import itertools
from collections import Counter

Rank = tuple[int, ...]


class Turns:
    """The tenant that holds the fewest slots goes next, and equals take turns.

    One tenant's jobs go by rank, the lowest first, and then in order of arrival.
    """

    def __init__(self, slots: int, for_one_tenant: int) -> None:
        self._free = slots
        self.for_one_tenant = for_one_tenant
        self._held = Counter[str]()
        self._arrivals = itertools.count()
        # The tenant that was served last comes last. No list is empty.
        self._waiting: dict[str, list[tuple[Rank, int, asyncio.Future[None]]]] = {}

    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def has_room(self, tenant: str) -> bool:
        return self._free > 0 and self._held[tenant] < self.for_one_tenant

    async def take(self, tenant: str, rank: Rank) -> None:
        if self.has_room(tenant):
            return self._hold(tenant)
        turn = asyncio.get_running_loop().create_future()
        entry = rank, next(self._arrivals), turn
        bisect.insort(self._waiting.setdefault(tenant, []), entry)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # its turn had just come
                self.give_back(tenant)
            elif entry in (waiting := self._waiting.get(tenant, [])):
                waiting.remove(entry)
                if not waiting:
                    del self._waiting[tenant]
            raise

    def give_back(self, tenant: str) -> None:
        self._free += 1
        self._held[tenant] -= 1
        while ready := list(filter(self.has_room, self._waiting)):
            tenant = min(ready, key=self._held.__getitem__)
            waiting = self._waiting.pop(tenant)
            turn = waiting.pop(0)[-1]
            if waiting:
                self._waiting[tenant] = waiting
            if not turn.cancelled():
                self._hold(tenant)
                turn.set_result(None)

    def _hold(self, tenant: str) -> None:
        self._free -= 1
        self._held[tenant] += 1
