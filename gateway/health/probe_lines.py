"""Where probes that are not urgent wait, so that a fleet's cost stays in bounds. No I/O."""

import math
from collections.abc import Iterator

from gateway.config.settings import Health
from gateway.health.batch_group import BatchGroup
from gateway.health.probe_order import ProbeOrder
from gateway.health.schedule import Need

# First probes, and those for /health/deep: so many are on their way. A slow one stops counting.
_AT_ONCE, _COUNTS_FOR = 16, 0.25
# Routine probes go in lumps, since to wake a worker costs more than a probe does.
_LUMP_EVERY, _EARLY = 0.5, 0.01  # a timer may be that early
# A routine probe that takes longer is costly. Those get this share of a replica's time.
_COSTLY, _COSTLY_SHARE = 0.01, 0.2
_PER_SECOND, _PER_INTERVAL = 10, 20


def routine_budget(settings: Health) -> float:
    """Probes a second. Whoever has shortened the interval wants more of them."""
    by_interval = _PER_INTERVAL * 1000 / settings.probe_interval_ms
    return settings.max_probes_per_second or max(_PER_SECOND, by_interval)


class ProbeLines:
    def __init__(self) -> None:
        self._bulk: dict[BatchGroup, None] = {}  # each line has the longest waiting first
        self._routine: dict[BatchGroup, None] = {}
        self._running: dict[object, float] = {}  # by tracker: when its probe was sent
        self._allowance, self._lump = 0.0, -math.inf
        self._rests_until: dict[str, float] = {}  # by replica, for costly probes

    def __contains__(self, group: BatchGroup) -> bool:
        return group in self._bulk or group in self._routine

    def join(self, group: BatchGroup, need: Need) -> None:
        (self._routine if need is Need.ROUTINE else self._bulk)[group] = None

    def leave(self, group: BatchGroup) -> None:
        self._bulk.pop(group, None)
        self._routine.pop(group, None)

    def due_at(self, now: float) -> float:
        if self._bulk:
            return now
        return (self._lump + 1) * _LUMP_EVERY - _EARLY if self._routine else math.inf

    def sent(self, order: ProbeOrder) -> None:
        tracker, now = order.tracker, order.sent_at
        if not order.routine:
            self._running[tracker] = now
            return
        self._allowance -= tracker.rules.probes_in_a_round
        if (cost := tracker.evidence.probes.cost) > _COSTLY:
            address, seconds = tracker.replica.address, cost * tracker.rules.probes_in_a_round
            rested = max(self._rests_until.get(address, 0.0), now - _LUMP_EVERY)
            self._rests_until[address] = rested + seconds / _COSTLY_SHARE

    def ended(self, order: ProbeOrder) -> None:
        self._running.pop(order.tracker, None)

    def next_in_bulk(self, now: float) -> Iterator[BatchGroup]:
        """Report each group's probes as `sent`, before the next group is taken."""
        self._running = {each: at for each, at in self._running.items() if now < at + _COUNTS_FOR}
        while self._bulk and len(self._running) < _AT_ONCE:
            del self._bulk[group := next(iter(self._bulk))]
            yield group

    def next_routine(self, per_second: float, now: float) -> Iterator[BatchGroup]:
        if (lump := (now + _EARLY) // _LUMP_EVERY) > self._lump:
            # What has gone unused is kept for a second, so a few models never wait at all.
            earned = (lump - self._lump) * _LUMP_EVERY * per_second
            self._allowance, self._lump = min(self._allowance + earned, max(per_second, 1)), lump
            self._rests_until = {at: end for at, end in self._rests_until.items() if end > now}
        for group in list(self._routine) if self._allowance > 0 else ():
            resting = now < self._rests_until.get(group.members[0].replica.address, 0.0)
            if not (resting and any(m.evidence.probes.cost > _COSTLY for m in group.members)):
                del self._routine[group]
                yield group
                if self._allowance <= 0:
                    return
