"""Where requests wait for a Triton, under `scale_to_zero`."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable

from gateway.admission import refusals

_LOOK_EVERY = 0.05


class WaitingRoom:
    """One timer looks for all, and only while someone waits. They leave in order of arrival."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], tuple[Hashable, Callable[[], bool]]] = {}
        self._counts = Counter[tuple[str, str]]()
        self._timer: asyncio.TimerHandle | None = None

    async def wait(
        self, tenant: str, model: str, most: int, asked: Hashable, must_wait: Callable[[], bool]
    ) -> None:
        """`must_wait` is the same for all that have `asked` for the same."""
        if (count := self._counts[tenant, model]) >= most:
            raise refusals.none_to_wait_for(count)
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = asked, must_wait
        self._counts[tenant, model] += 1
        self._look_soon()
        try:
            await turn
        finally:
            del self._waiting[turn]
            self._counts[tenant, model] -= 1

    def by_model(self) -> Counter[str]:
        found = Counter[str]()
        for (_, model), count in (+self._counts).items():
            found[model] += count
        return found

    def _look_soon(self) -> None:
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._timer = None
        self._look_soon()
        over = {
            asked for asked, must_wait in dict(self._waiting.values()).items() if not must_wait()
        }
        for turn, (asked, _) in self._waiting.items() if over else ():
            if asked in over and not turn.done():
                turn.set_result(None)
