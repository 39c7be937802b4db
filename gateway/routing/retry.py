"""Decides whether a request that failed is sent again, and how. No I/O."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from gateway.errors import GatewayError, ReplicaLost, Unavailable
from gateway.triton import failures

_RESERVE = 512  # enough to retry every request that was running on a lost replica
_PER_REQUEST = 0.1
_MAX_LOADS = 3  # for one request


class Fault(enum.Enum):
    CALLER = enum.auto()  # or nobody's that a retry could mend, as when the model is overloaded
    BATCH = enum.auto()  # of one of the requests that ran together
    MODEL = enum.auto()  # unless the input was bad, which only another replica can show
    CONFIG = enum.auto()  # the replica may have another one than its peers
    REPLICA = enum.auto()


class Outcome(NamedTuple):
    faults: tuple[Fault, ...]  # each that is possible
    may_have_run: bool

    @classmethod
    def of(cls, error: GatewayError) -> "Outcome":
        if isinstance(error, failures.ConfigMismatch):
            return cls((Fault.CONFIG,), False)
        if isinstance(error, Unavailable | failures.ModelGone | ReplicaLost):
            return cls((Fault.REPLICA,), isinstance(error, ReplicaLost | failures.Stopping))
        ran = failures.is_models_answer(error)
        faults = [Fault.MODEL] if isinstance(error, failures.Raised) else []
        faults += [Fault.BATCH] if ran and error.shared else []
        return cls((*faults, Fault.CALLER), ran)


class Retry(enum.Enum):
    ELSEWHERE = enum.auto()
    AFTER_A_LOAD = enum.auto()
    ON_ANOTHER_CONFIG = enum.auto()
    TO_COMPARE = enum.auto()
    ALONE = enum.auto()


_CURES = {
    Fault.CALLER: (),
    Fault.BATCH: (Retry.ALONE,),
    Fault.MODEL: (Retry.TO_COMPARE,),
    Fault.CONFIG: (Retry.ON_ANOTHER_CONFIG,),
    Fault.REPLICA: (Retry.ELSEWHERE, Retry.AFTER_A_LOAD),
}


@dataclass(slots=True)
class Allowance:
    """What one request has left."""

    runs_again: bool
    loads: int = _MAX_LOADS


class RetryPolicy:
    """A budget keeps second runs to a fraction of the traffic, so that they feed no overload."""

    def __init__(self) -> None:
        self._tokens = float(_RESERVE)

    def deposit(self) -> None:
        self._tokens = min(self._tokens + _PER_REQUEST, _RESERVE)

    def options(self, outcome: Outcome, left: Allowance) -> list[Retry]:
        """The retries that are safe and may help, best first."""
        if outcome.may_have_run and not (left.runs_again and self._tokens >= 1):
            return []
        cures = [cure for fault in outcome.faults for cure in _CURES[fault]]
        return [cure for cure in cures if left.loads or cure is not Retry.AFTER_A_LOAD]

    def spend(self, retry: Retry, outcome: Outcome, left: Allowance) -> None:
        left.loads -= retry is Retry.AFTER_A_LOAD
        if outcome.may_have_run:
            left.runs_again = False
            self._tokens -= retry is not Retry.ALONE  # or bad input could use up the budget
