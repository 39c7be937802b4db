"""One gateway's part in one rollout: what it knows, and what it has yet to store. No I/O.

Only the store advances a rollout. But a gateway rolls it back by itself, so that its callers wait
for no store, and tells the store afterwards.
"""

from dataclasses import replace
from operator import attrgetter

from gateway.config.rollout import Rollout
from gateway.rollouts.document import Entry, Stored
from gateway.rollouts.judge import Fault
from gateway.rollouts.standing import Standing
from gateway.rollouts.tally import Tally

_PROGRESS = attrgetter("progress")


class Member:
    def __init__(self, gateway: str, rollout: Rollout, known: Standing | None = None) -> None:
        self.rollout = rollout
        self.known = known  # None until the store has been read
        self.gateways = 1
        self._gateway = gateway
        self._forget_stage()

    def _forget_stage(self) -> None:
        self._batch, self._number = Tally(), 0  # sent until the store is seen to have it
        self._later = Tally()
        self._recent = Tally()

    @property
    def standing(self) -> Standing | None:
        """With what the store lacks so far."""
        if not (self.known and self.known.runs):
            return self.known
        return replace(self.known, tally=self.known.tally + self._batch + self._later)

    def add(self, stage: float, tally: Tally, now: float) -> None:
        if not (self.known and self.known.runs and self.known.stage == stage):
            return
        self._later += tally
        standing = self.standing
        assert standing
        judge = standing.judge(self.rollout)
        fault, self._recent = judge.watch(self._recent + tally, standing.tally)
        if fault := judge.fault(standing.tally, now - standing.since) or fault:
            self.roll_back(fault, now)

    def roll_back(self, fault: Fault, now: float) -> None:
        if (standing := self.standing) and standing.runs:
            self.known = standing.rolled_back(fault, standing.tally, now)

    def begin_exchange(self, number: int) -> None:
        """`number` must rise, also from one coordinator to the next."""
        if not self._number and self._later:
            self._batch, self._number, self._later = self._later, number, Tally()

    def change(self, stored: Stored, may_shadow: bool, now: float) -> None:
        """Changes only `stored`, so it may be called any number of times."""
        is_lost = self.rollout.key not in stored.rollouts
        entry = stored.visit(self.rollout.key, self._gateway, now)
        standing, known = entry.standing, self.known
        if known and (is_lost or known.progress > standing.progress):
            standing = known
        if known and known.runs and known.progress == standing.progress:
            standing = standing.with_batch(self._gateway, self._number, self._batch)
        entry.standing = standing.judged(self.rollout, may_shadow, now)

    def end_exchange(self, entry: Entry) -> None:
        """It may have rolled back meanwhile."""
        before, self.gateways = self.known, len(entry.gateways)
        self.known = max(entry.standing, before or entry.standing, key=_PROGRESS)
        self._batch, self._number = Tally(), 0
        if not before or before.progress != self.known.progress:
            self._forget_stage()
