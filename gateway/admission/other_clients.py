"""How much of one model's work inside one Triton is not this gateway's. No I/O.

Triton serves in order of arrival, so each client's share of a model is its share of the queue.
A gateway that kept only two batches there would starve beside a client that keeps a hundred.
So the gateway may keep almost as much there as the other clients did before it joined in.

Other gateways look like any client. If each followed the others' load, they would fill Triton's
queue between them. So when that load grows, the gateway stops matching it for a moment, as they
all do. If the load then falls back, it came from gateways, and less is matched from then on.
"""

from gateway.tensors.model import Timing

_MATCHED = 0.85  # below 1, so that two gateways leave each other at their least
_REGAINED_PER_SECOND = 0.01
_EXECUTIONS_PER_READING = 4  # Triton counts a request when it ends, so fewer give a coarse figure
_GROWN = 1.4


class OtherClients:
    """Loads are in batch items, as if the others' requests were as large as ours."""

    def __init__(self) -> None:
        self.load = 0.0
        self.base = 0.0  # their load while we do not match it
        self._matched = _MATCHED
        self._steady = False
        self._check_until: float | None = None
        self._peak = 0.0
        self._read_at: float | None = None
        self._seconds = 0.0  # that all clients' requests have spent in Triton since then

    @property
    def allowance(self) -> float:
        """What this gateway may have inside Triton, to get its share."""
        return self._matched * self.base if self._steady and not self._check_until else 0.0

    def update(self, timing: Timing, ours: float, cost: float, matching: bool, now: float) -> None:
        """`ours` is the gateway's own load, and `cost` the batch items in one of its requests."""
        self._seconds += timing.total
        if self._read_at is None:
            return self.idle(now)
        elapsed = now - self._read_at
        if elapsed <= _EXECUTIONS_PER_READING * timing.execution:
            return None
        earlier = self.load
        self.load = max(self._seconds / elapsed * cost - ours, 0.0)  # by Little's law
        self._begin_reading(now)

        if self._check_until:
            self._peak = max(self._peak, self.load)
            if now >= self._check_until and _alike(self.load, earlier):
                self._end_check(ours)
        elif not matching:
            self.base, self._steady = self.load, _alike(self.load, earlier)
        elif max(self.load, earlier) < self.base:  # one reading may be off
            self.base = max(self.load, earlier)
        elif min(self.load, earlier) > _GROWN * self.base:
            # What is in the queue must drain, and what follows it must be counted.
            self._check_until = now + 2 * (timing.queue + timing.execution) + 1.5 * elapsed
            self._peak = self.load
        return None

    def _end_check(self, ours: float) -> None:
        if self.load < (self.base + self._peak) / 2:
            # Half of what would keep us where we are now.
            self._matched = min(self._matched, ours / max(self.load, 1)) / 2
        self._check_until, self.base = None, self.load

    def idle(self, now: float) -> None:
        """The model has ended nothing since the last poll, and we have nothing in it."""
        self.load = 0.0
        self._begin_reading(now)

    def _begin_reading(self, now: float) -> None:
        regained = _REGAINED_PER_SECOND * (now - (self._read_at or now))
        self._matched = min(self._matched + regained, _MATCHED)
        self._read_at, self._seconds = now, 0.0


def _alike(one: float, other: float) -> bool:
    return max(one, other) <= _GROWN * min(one, other) + 1
