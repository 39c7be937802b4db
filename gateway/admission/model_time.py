"""How much of a model's time each call took on one replica. No I/O.

Triton does not say, and a call's latency includes its wait behind others. But Triton serves in
order of arrival. So a call began when enough of those ahead of it had ended, in any worker. Calls
that then ran in one batch share its time by their rows.
"""

from bisect import bisect_left

from gateway.admission.job import Permit
from gateway.runtime.shared_numbers import MAX_WORKERS, Numbers
from gateway.tensors.model import Model

_REMEMBERED = 256  # calls that have ended
# The layout of the shared block.
_WORKERS, _CALLS_ENDED, _ITEMS_ENDED, _LOADS = range(4)
_ENDED_AT = _LOADS + MAX_WORKERS
_ITEMS_THEN = _ENDED_AT + _REMEMBERED


class ModelTime:
    def __init__(self, numbers: Numbers, address: str, model_key: str) -> None:
        self._block = numbers.block(_ITEMS_THEN + _REMEMBERED, "model time", address, model_key)
        self._own = _LOADS + numbers.row
        self._block[self._own] = 0  # a dead worker may have left its load there
        self._block[_WORKERS] = max(self._block[_WORKERS], numbers.row + 1)

    def load(self) -> float:
        """The batch items that all workers have inside this replica."""
        return sum(self._block[_LOADS : _LOADS + int(self._block[_WORKERS])])

    def begin(self, permit: Permit) -> None:
        self._block[self._own] += permit.cost
        permit.load_found, permit.items_ended = self.load(), self._block[_ITEMS_ENDED]

    def end(self, permit: Permit, model: Model, is_engine: bool, now: float) -> tuple[float, float]:
        """The seconds that the call ran on one instance or in an engine, and its part of them."""
        block, cost, began, batch = self._block, permit.cost, permit.granted_at, 1.0
        calls = int(block[_CALLS_ENDED])
        if not is_engine:
            if calls and (ahead := permit.load_found - model.capacity) > 0:
                began = max(began, self._time_when(permit.items_ended + ahead, calls))
            if model.mixes_requests:
                running = min(max(permit.load_found, self.load()), model.capacity)
                batch = max(running / model.instances / cost, 1.0)
        block[self._own] -= cost
        block[_CALLS_ENDED] = calls + 1
        block[_ITEMS_ENDED] += cost
        at = calls % _REMEMBERED
        block[_ENDED_AT + at], block[_ITEMS_THEN + at] = now, block[_ITEMS_ENDED]
        return (ran := max(now - began, 0.0)), ran / batch

    def _time_when(self, items: float, calls: int) -> float:
        """When so many items had ended. The last call's end, if they have not yet."""
        block, call = self._block, calls - 1
        if block[_ITEMS_THEN + call % _REMEMBERED] > items:
            known = range(max(calls - _REMEMBERED, 0), calls)
            call = known.start + bisect_left(
                known, items, key=lambda each: block[_ITEMS_THEN + each % _REMEMBERED]
            )
        return block[_ENDED_AT + call % _REMEMBERED]
