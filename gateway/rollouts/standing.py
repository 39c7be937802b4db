"""Where one rollout stands, and the rules by which that changes. No I/O.

A standing only moves forward: from shadow through the weights to done, or to rolled back. So where
a gateway and the store differ, the one that is further on is right.
"""

import enum
from dataclasses import dataclass, field, replace

from gateway.config.rollout import Rollout
from gateway.rollouts.judge import Cause, Fault, Judge
from gateway.rollouts.tally import Side, Tally


class State(enum.StrEnum):
    SHADOWING = "shadowing"
    STEPPING = "stepping"
    DONE = "done"
    ROLLED_BACK = "rolled_back"


@dataclass(frozen=True, slots=True)
class Standing:
    state: State = State.SHADOWING
    stage: float = 0.0  # the percentage for `to`; once it has ended, that of its last stage
    since: float = 0.0  # by the store's clock
    cause: Cause | None = None
    reason: str = ""
    tally: Tally = field(default_factory=Tally)  # of this stage, over all gateways
    earlier: Side = field(default_factory=Side)  # `from` in the stage before
    shadowed: Tally | None = None  # the comparisons of the shadow stage, once that has ended
    # The number of the last batch in the tally, from each gateway.
    added: dict[str, int] = field(default_factory=dict)

    @property
    def runs(self) -> bool:
        return self.state in (State.SHADOWING, State.STEPPING)

    @property
    def weight(self) -> float:
        return {State.DONE: 100.0, State.ROLLED_BACK: 0.0}.get(self.state, self.stage)

    @property
    def progress(self) -> tuple[int, float]:
        return list(State).index(self.state), self.stage if self.runs else 0.0

    def judge(self, rollout: Rollout) -> Judge:
        return Judge(rollout, self.stage, self.earlier)

    def rolled_back(self, fault: Fault, tally: Tally, now: float) -> "Standing":
        cause, reason = fault
        ended = replace(self, state=State.ROLLED_BACK, since=now, tally=tally, added={})
        return replace(ended, cause=cause, reason=reason)

    def with_batch(self, gateway: str, number: int, batch: Tally) -> "Standing":
        """A batch that comes again is not counted again."""
        if number <= self.added.get(gateway, 0):
            return self
        return replace(self, tally=self.tally + batch, added={**self.added, gateway: number})

    def judged(self, rollout: Rollout, may_shadow: bool, now: float) -> "Standing":
        if not self.runs:
            return self
        judge, tally, lasted = self.judge(rollout), self.tally, now - self.since
        if fault := judge.fault(tally, lasted):
            return self.rolled_back(fault, tally, now)
        is_shadow = self.state is State.SHADOWING
        if not (judge.passes(tally, lasted) or (is_shadow and not may_shadow)):
            return self
        if not (later := [step for step in rollout.steps if step > self.stage]):
            return replace(self, state=State.DONE, since=now, added={})
        shadowed = replace(tally, old=Side(), new=Side()) if is_shadow else self.shadowed
        return Standing(
            State.STEPPING, later[0], now, earlier=judge.reference(tally), shadowed=shadowed
        )
