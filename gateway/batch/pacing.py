"""How many requests are under way at once."""

import asyncio
from collections import deque

LEAST, MOST = 2, 512
_HARMLESS_WAIT = 0.01  # seconds
_STEP = 0.1  # for each reply, so a tenth in each round


class Pace:
    """Aims for one request that waits for each that runs. No I/O.

    Fewer would let the model idle between batches, and more would only fill the gateway's queue.
    """

    def __init__(self) -> None:
        self._limit, self._starting = float(LEAST), True

    @property
    def limit(self) -> int:
        return int(self._limit)

    def answered(self, seconds: float, in_triton: float, under_way: int) -> None:
        if seconds - in_triton > max(in_triton, _HARMLESS_WAIT):
            self._limit = max(self._limit - _STEP, LEAST)
            self._starting = self._starting and self._limit == LEAST  # first replies are slow
        elif 2 * under_way >= self._limit:
            self._limit = min(self._limit + (1 if self._starting else _STEP), MOST)

    def refused(self) -> None:
        self._limit, self._starting = max(self._limit - 1, LEAST), False


class Turns:
    """Lets requests go in the order in which they ask, as far as the pace allows."""

    def __init__(self) -> None:
        self.pace, self.under_way, self._isolated = Pace(), 0, False
        # At most one for each row that has been read and has no answer.
        self._waiting: deque[tuple[asyncio.Future[None], bool]] = deque()

    async def take(self, isolated: bool = False) -> None:
        """An isolated request has no other beside it."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((turn, isolated))
        self._admit()
        await turn

    def give_back(self) -> None:
        self.under_way, self._isolated = self.under_way - 1, False
        self._admit()

    def _admit(self) -> None:
        while self._waiting and not self._isolated:
            turn, isolated = self._waiting[0]
            if self.under_way >= (1 if isolated else self.pace.limit):
                return
            self._waiting.popleft()
            if not turn.cancelled():
                self.under_way, self._isolated = self.under_way + 1, isolated
                turn.set_result(None)
