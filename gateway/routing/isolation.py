"""Which requests of a batching model are kept out of other requests' batches. No I/O.

To run alone costs a whole execution, and gains nothing if the model fails bad requests one by one,
or is broken. So it is done only as far as it has helped: a request that fails in a batch and then
succeeds alone was another's victim.
"""

import enum
from collections.abc import Callable, Hashable

from gateway.routing.suspects import Suspects
from gateway.tensors.tensor import Request

_ON_TRUST, _REGAINED_PER_SECOND = 8, 0.2  # second runs that need no victim
_FOR_A_VICTIM, _MOST = 3, 16  # the last also limits how many suspects wait
_VICTIM_COUNTS_FOR = 10.0


class Suspicion(enum.Enum):
    INPUT = enum.auto()  # it has failed alone before
    CONNECTION = enum.auto()  # another input on it has


class Isolation:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.under_way = 0  # requests that wait or run alone, with input that may be good
        self._clock = clock
        self._suspects = Suspects(clock)
        self._credit, self._credit_at = float(_ON_TRUST), clock()
        self._needed_until = 0.0

    def suspicion(self, peer: Hashable, request: Request) -> Suspicion | None:
        """Why the request goes alone from the start, if it does."""
        if (now := self._clock()) >= self._needed_until:
            return None
        if self._suspects.include(None, request):
            self._needed_until = now + _VICTIM_COUNTS_FOR
            return Suspicion.INPUT
        of_peer = peer in self._suspects.marks and self.under_way < _MOST
        return Suspicion.CONNECTION if of_peer else None

    def take_second_run(self) -> bool:
        now = self._clock()
        regained = self._credit + _REGAINED_PER_SECOND * (now - self._credit_at)
        self._credit, self._credit_at = max(self._credit, min(regained, _ON_TRUST)), now
        if allowed := self._credit >= 1:
            self._credit -= 1
        return allowed

    def failed_alone(self, peer: Hashable, request: Request) -> None:
        self._suspects.add(peer, request)

    def served_alone(self, peer: Hashable, request: Request, was_victim: bool) -> None:
        self._suspects.remove(peer, request)
        if was_victim:
            self._credit = min(self._credit + _FOR_A_VICTIM, _MOST)
            self._needed_until = self._clock() + _VICTIM_COUNTS_FOR
