"""One stage of a rollout in one worker: which requests count for which side, and as what."""

from dataclasses import dataclass, field

from gateway.config.rollout import Rollout
from gateway.errors import (
    DeadlineExceeded,
    GatewayError,
    HungUp,
    InvalidRequest,
    ModelError,
    ReplicaLost,
)
from gateway.rollouts.published import Stage
from gateway.rollouts.spare import Allowance
from gateway.rollouts.tally import Side, Tally, note
from gateway.triton.failures import SequenceLost

_ONE_LOSS = 1.0  # seconds


@dataclass(eq=False, slots=True)
class Trial:
    name: str
    rollout: Rollout
    stage: Stage
    tally: Tally = field(default_factory=Tally)  # since the last report
    allowance: Allowance = field(default_factory=Allowance)
    _lost_at: dict[bool, float] = field(default_factory=dict)

    @property
    def shadows(self) -> bool:
        return not self.stage.weight

    def is_new(self, model: str, version: str) -> bool | None:
        """Whether that is `to`. None if it is neither side, or does not count in this stage."""
        old, new = self.rollout.from_, self.rollout.to
        if model == old.model and old.version in ("", version):
            return False
        if model == new.model and new.version in ("", version) and not self.shadows:
            return True
        return None

    def side(self, is_new: bool) -> Side:
        return self.tally.new if is_new else self.tally.old

    def counts_refusals(self) -> bool:
        """Whether a caller's 400 counts. It does only while both sides get such callers."""
        is_first = self.stage.weight == self.rollout.steps[0] and not self.rollout.shadow
        return not self.shadows and (self.stage.weight < 100 or is_first)

    def add_failure(self, is_new: bool, error: GatewayError, waited: float, now: float) -> None:
        """`waited` is its time in Triton. Overload and missing replicas count for nobody."""
        side = self.side(is_new)
        if isinstance(error, DeadlineExceeded | HungUp) and waited:
            note(side.unanswered, waited)
            return
        if isinstance(error, ReplicaLost) and not isinstance(error, SequenceLost):
            # A crash fails all that were inside, and at most one of them has caused it.
            last, self._lost_at[is_new] = self._lost_at.get(is_new), now
            if last is not None and now < last + _ONE_LOSS:
                return
        elif not isinstance(error, ModelError | InvalidRequest):
            return
        side.requests += 1
        side.errors += 1
