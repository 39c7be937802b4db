"""How many requests are under way at once."""

import asyncio
from collections import deque

LEAST, MOST = 2, 512
_MOST_AT_FIRST = 64
_STEP = 1.5
_WORTH_A_STEP = 1.05  # the gain in rate
_REST = 3  # rounds between two trials, once one has failed


class Pace:
    """Finds the fewest requests at once that give nearly the full rate. No I/O.

    More would only queue, partly inside Triton, where a live caller cannot pass them. So it tries
    a step up or down, keeps on while that pays, and otherwise steps back and rests.
    """

    def __init__(self, first: int = LEAST) -> None:
        self._up, self._rest = True, 0
        self._before: tuple[int, float] | None = None  # the limit and the rate, during a trial
        self.limit = min(max(first, LEAST), _MOST_AT_FIRST)
        self._replies, self._used, self._seconds = 0, 0, 1e-9

    def answered(self, seconds: float, under_way: int) -> None:
        self._replies += 1
        self._used = max(self._used, under_way)
        if (counted := self._replies - self.limit) > 0:  # the first were sent in the last round
            self._seconds += seconds
            if counted >= max(2 * self.limit, 8):
                # By Little's law. Counting by the clock would be upset by replies in batches.
                self._end_round(min(self._used, self.limit) * counted / self._seconds)

    def refused(self) -> None:
        self._before = None
        self._begin_round(self.limit - 1)

    def _end_round(self, rate: float) -> None:
        if self._before:
            (limit, old), self._before = self._before, None
            more, fewer = (rate, old) if self._up else (old, rate)
            if (more > _WORTH_A_STEP * fewer) != self._up or limit == self.limit:
                self._up, self._rest = not self._up, _REST
                return self._begin_round(limit)
        if self._rest:
            self._rest -= 1
            return self._begin_round(self.limit)
        self._up = self._up or self.limit == LEAST
        self._before = self.limit, rate
        self._begin_round(round(self.limit * _STEP if self._up else self.limit / _STEP))

    def _begin_round(self, limit: int) -> None:
        self.limit = min(max(limit, LEAST), MOST)
        self._replies, self._used, self._seconds = 0, 0, 1e-9


class Turns:
    """Lets requests go in the order in which they ask, as far as the pace allows."""

    def __init__(self, first: int = LEAST) -> None:
        self.pace, self.under_way, self._isolated = Pace(first), 0, False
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
