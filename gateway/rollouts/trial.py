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


@dataclass(eq=False, slots=True)
class Trial:
    name: str
    rollout: Rollout
    stage: Stage
    tally: Tally = field(default_factory=Tally)  # since the last report
    allowance: Allowance = field(default_factory=Allowance)
    rests_until: float = 0.0  # no shadow begins before this
    _stalled: set[bool] = field(default_factory=set)  # those sides, since the last answer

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

    def add_answer(self, is_new: bool) -> None:
        self.side(is_new).requests += 1
        self._stalled.clear()  # an answer of either side shows that Triton runs

    def add_failure(self, is_new: bool, error: GatewayError, waited: float) -> None:
        """`waited` is its time in Triton. Overload and missing replicas count for nobody."""
        side = self.side(is_new)
        is_late = isinstance(error, DeadlineExceeded | HungUp) and waited > 0
        if is_late or (isinstance(error, ReplicaLost) and not isinstance(error, SequenceLost)):
            # A crash or a freeze of Triton fails all that is inside, so that counts once.
            if is_new in self._stalled:
                return
            self._stalled.add(is_new)
        elif not isinstance(error, ModelError | InvalidRequest):
            return
        if is_late:
            note(side.unanswered, waited)
        else:
            side.requests += 1
            side.errors += 1
