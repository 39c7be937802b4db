"""Keeps the queue of an engine, such as vLLM, in the gateway, where tenants take turns. No I/O.

An engine accepts any number of requests, and Triton's statistics do not show those that wait in
it. But if even the quickest first response of late was slow, it has a standing queue, as in CoDel.
The limit is then what the engine runs, and a little more. Only streams of several responses tell:
the time to a single response depends on its length.
"""

import math

from gateway.admission.job import Permit
from gateway.admission.limit import DEFAULT_LIMIT

_SLOW_FACTOR, _SLOW_SECONDS = 2.0, 0.05  # over the quickest first response
_WAITS_VARY = 3  # times the shortest of late


class EngineLimit:
    def __init__(self) -> None:
        self.value = DEFAULT_LIMIT
        self._inside: dict[Permit, bool] = {}  # in the order sent; whether it has been timed
        self._quickest = self._quickest_of_late = math.inf
        self._usual_wait = 0.0

    def sent(self, permit: Permit) -> None:
        self._inside[permit] = False

    def ended(self, permit: Permit) -> None:
        if self._inside.pop(permit, True) is False:
            self._time(permit)

    def waited(self, permit: Permit) -> float:
        """For how long the call was in the engine's queue. A long prompt's own time is not that."""
        if permit.answered_after is None:
            return math.inf if self._usual_wait else 0.0
        return max(min(permit.answered_after - self._quickest, _WAITS_VARY * self._usual_wait), 0.0)

    def adapt(self, was_reached: bool) -> None:
        for permit, timed in self._inside.items():
            self._inside[permit] = timed or self._time(permit)
        of_late, self._quickest_of_late = self._quickest_of_late, math.inf
        self._quickest = min(self._quickest, of_late)
        if of_late == math.inf and was_reached and any(self._inside.values()):
            return  # long streams fill it, and nothing has been learned
        # Engines begin in order of arrival, so a call runs if a later one has responded.
        answered = [n for n, each in enumerate(self._inside, 1) if each.answered_after is not None]
        running = max(answered, default=0)
        is_slow = math.inf > of_late > _SLOW_FACTOR * self._quickest + _SLOW_SECONDS
        self._usual_wait = of_late - self._quickest if is_slow else 0.0
        if is_slow and running < len(self._inside):
            self.value = min(running + math.ceil(max(running, 1) / 8), DEFAULT_LIMIT)
        else:
            self.value = min(self.value + math.ceil(self.value / 4), DEFAULT_LIMIT)

    def _time(self, permit: Permit) -> bool:
        if permit.answered_after is None or not permit.responded_again:
            return False
        self._quickest_of_late = min(self._quickest_of_late, permit.answered_after)
        return True
