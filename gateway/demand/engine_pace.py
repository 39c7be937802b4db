"""How much of an engine, such as vLLM, one request takes. No I/O.

Triton's statistics show nothing of an engine's work. A request holds one of its slots for as long
as its stream runs, and the number of slots shows once streams have had to wait for one.
"""

import statistics
from collections import deque
from collections.abc import Collection

from gateway.admission.job import Permit
from gateway.admission.limit import DEFAULT_LIMIT
from gateway.demand.offers import WINDOW
from gateway.demand.pace import Rules

_KEPT, _LAST = 256, 16  # calls
_SLOW_FACTOR, _SLOW_SECONDS = 2.0, 0.05  # over the usual first response
_FULL_ABOVE = 0.7  # of the last calls have waited
_SLOTS_REMEMBERED = 3600.0


class EnginePace:
    def __init__(self) -> None:
        self.slots = 0.0  # until it has been full
        self.running = 0.0  # streams of all clients, of late
        self.held: deque[tuple[float, float]] = deque(maxlen=_KEPT)  # when, and a slot's seconds
        self._unhindered: deque[float] = deque(maxlen=_LAST)  # seconds to a first response
        self._last: deque[tuple[bool, int]] = deque(maxlen=_LAST)  # it waited; our streams then
        self._counts: deque[tuple[float, int, int]] = deque()  # when, our calls, and everybody's
        self._when_full: deque[float] = deque(maxlen=2 * WINDOW)  # streams, at each poll
        self._full_at = 0.0

    def ended(self, permit: Permit, running: int, now: float) -> None:
        """`running` are this worker's streams there, with the permit's own."""
        lasted, first = now - permit.granted_at, permit.answered_after
        if first is not None and permit.responded_again and permit.first_in_line:
            self._unhindered.append(first)
        wait = 0.0
        # The time to a lone response depends on its length, so it shows no wait.
        if self._unhindered and (first is None or permit.responded_again):
            usual, waited = statistics.median_low(self._unhindered), first or lasted
            wait = waited - usual if waited > _SLOW_FACTOR * usual + _SLOW_SECONDS else 0.0
        self._last.append((wait > 0, running))
        if first is not None:
            self.held.append((now, lasted - wait))
            while len(self.held) > _LAST and self.held[0][0] < now - WINDOW:
                self.held.popleft()

    def polled(self, ours: int, everybodys: int, now: float) -> None:
        """With the requests so far. Other workers and gateways hold slots in that proportion."""
        counts = self._counts
        if counts and (ours < counts[-1][1] or everybodys < counts[-1][2]):
            counts.clear()
        counts.append((now, ours, everybodys))
        while len(counts) > 2 and counts[0][0] < now - WINDOW:
            counts.popleft()
        ours, everybodys = ours - counts[0][1], everybodys - counts[0][2]
        if len(self._last) < _LAST or not ours:
            return
        waited, running = map(statistics.fmean, zip(*self._last, strict=True))
        self.running = 1 + (running - 1) * max(everybodys / ours, 1.0)  # each has seen itself
        has_more = not waited and self.running > self.slots > 0
        if has_more or (waited > _FULL_ABOVE and self.running >= 1 and self.held):
            self._when_full.append(self.running / self._responding())
            self.slots, self._full_at = statistics.median(self._when_full), now
        elif now > self._full_at + _SLOTS_REMEMBERED:
            self._when_full.clear()
            self.slots = 0.0

    def _responding(self) -> float:
        """The share of a slot's time that follows its first response. Only then is it seen."""
        first = statistics.median_low(self._unhindered or [0.0])
        return max(1 - first / statistics.fmean(seconds for _, seconds in self.held), 0.1)


def seconds_in(engines: Collection[EnginePace], rules: Rules) -> float:
    """Of one replica's time, for one request. The replicas are taken to be alike."""
    if not (held := [seconds for each in engines for _, seconds in each.held]):
        return 0.0
    assumed = max(rules.max_inflight or DEFAULT_LIMIT, *[each.running for each in engines])
    slots = [each.slots for each in engines if each.slots] or [assumed]
    return statistics.fmean(held) / statistics.fmean(slots)
