"""Where requests wait for a Triton, under `scale_to_zero`."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from gateway.admission import refusals
from gateway.admission.priority import Priority
from gateway.errors import Overloaded

_LOOK_EVERY = 0.05
_Turn = asyncio.Future[Overloaded | None]
_Turns = dict[_Turn, None]  # in order of arrival


class WaitingRoom:
    """One timer looks for all, and only while someone waits. They leave in order of arrival."""

    def __init__(self) -> None:
        self._waiting: dict[_Turn, tuple[Hashable, Callable[[], bool]]] = {}
        self._lines = defaultdict[tuple[str, str], dict[Priority, _Turns]](dict)
        self._timer: asyncio.TimerHandle | None = None

    async def wait(
        self,
        line: tuple[str, str],
        priority: Priority,
        most: int,
        asked: Hashable,
        must_wait: Callable[[], bool],
    ) -> None:
        """`line` is a tenant and a model. `must_wait` is alike for all that `asked` the same."""
        by_priority = self._lines[line]
        if (count := sum(map(len, by_priority.values()))) >= most:
            lowest = max((each for each, turns in by_priority.items() if turns), default=priority)
            if lowest <= priority:
                raise refusals.none_to_wait_for(count)
            # As in a model's queue, one that matters less gives way.
            if not (shed := by_priority[lowest].popitem()[0]).done():
                shed.set_result(refusals.none_to_wait_for(count))
        turn: _Turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = asked, must_wait
        by_priority.setdefault(priority, {})[turn] = None
        self._look_soon()
        try:
            if refusal := await turn:
                raise refusal
        finally:
            del self._waiting[turn]
            by_priority[priority].pop(turn, None)

    def by_model(self) -> Counter[str]:
        found = Counter[str]()
        for (_, model), by_priority in self._lines.items():
            found[model] += sum(map(len, by_priority.values()))
        return +found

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
