"""Decides whether a request that failed is sent again, and how. No I/O."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from gateway.errors import GatewayError, InvalidRequest, ModelError, ReplicaLost, Unavailable
from gateway.triton import failures

_RESERVE = 512  # enough to retry every request that was running on a lost replica
_PER_REQUEST = 0.1
_MAX_LOADS = 3  # for one request


class MergedCallFailed(ModelError):
    """Stands in for the error of a call with several callers, since that may quote any of them."""

    def __init__(self, cause: GatewayError, half: Hashable, share: float) -> None:
        super().__init__("a call that this request shared with others failed; retry")
        self.cause = cause
        self.half = half  # the same for those that run together next; None if it has no others
        self.share = share  # of the call


class Unusable(ModelError):
    """The call held more rows than the request's, and its reply cannot stand for the request."""


def for_each(error: Exception, callers: int) -> list[Exception]:
    """What each caller of a failed call is told.

    Input that killed a process is not looked for, since the search would kill more.
    """
    nobodys = isinstance(error, Unusable | failures.ProcessGone | failures.NeverAnswered)
    if callers == 1 or nobodys or not isinstance(error, ModelError | InvalidRequest):
        return [error] * callers
    errors: list[Exception] = []
    for count in callers // 2, callers - callers // 2:
        half = object() if count > 1 else None
        errors += [MergedCallFailed(error, half, 1 / callers) for _ in range(count)]
    return errors


class Fault(enum.Enum):
    MERGED_CALL = enum.auto()  # of one of the requests that the gateway sent together
    MERGING = enum.auto()  # of the gateway, for sending them together
    BATCH = enum.auto()  # of one of the requests that Triton ran together
    MODEL = enum.auto()  # unless the input was bad, which only another replica can show
    CONFIG = enum.auto()  # the model may have another one than we thought, here or elsewhere
    REPLICA = enum.auto()
    SEQUENCE = enum.auto()  # it is not where it was looked for


class Outcome(NamedTuple):
    faults: tuple[Fault, ...]  # each that is possible; none if no retry could mend it
    may_have_run: bool

    @classmethod
    def of(cls, error: GatewayError, sent: bool = True) -> "Outcome":
        if isinstance(error, MergedCallFailed):
            # No replicas are compared, since to serve one of its callers elsewhere proves nothing.
            faults, ran = cls.of(error.cause)
            return cls((*(f for f in faults if f is Fault.CONFIG), Fault.MERGED_CALL), ran)
        if isinstance(error, Unusable):
            return cls((Fault.MERGING,), True)
        if isinstance(error, failures.SequenceUnknown | failures.SequenceLost):
            return cls((Fault.SEQUENCE,), False)
        if isinstance(error, failures.ConfigMismatch if sent else InvalidRequest):
            return cls((Fault.CONFIG,), False)
        if isinstance(error, Unavailable | failures.ModelGone | ReplicaLost):
            return cls((Fault.REPLICA,), isinstance(error, ReplicaLost | failures.Stopping))
        ran = failures.is_models_answer(error)
        faults = (Fault.MODEL,) if isinstance(error, failures.Raised) else ()
        return cls((*faults, Fault.BATCH) if ran and error.shared else faults, ran)


class Retry(enum.Enum):
    # The router makes these.
    ELSEWHERE = enum.auto()
    AFTER_A_LOAD = enum.auto()
    ON_ANOTHER_CONFIG = enum.auto()
    TO_COMPARE = enum.auto()
    IN_HALVES = enum.auto()
    ALONE = enum.auto()
    AS_SENT = enum.auto()
    # The pipeline makes these, once the router has given up.
    ON_ANOTHER_TARGET = enum.auto()
    DECODED_AGAIN = enum.auto()


_CURES = {
    Fault.MERGED_CALL: (Retry.IN_HALVES,),
    Fault.MERGING: (Retry.AS_SENT,),
    Fault.BATCH: (Retry.ALONE,),
    Fault.MODEL: (Retry.TO_COMPARE,),
    Fault.CONFIG: (Retry.ON_ANOTHER_CONFIG, Retry.DECODED_AGAIN),
    Fault.REPLICA: (Retry.ELSEWHERE, Retry.AFTER_A_LOAD, Retry.ON_ANOTHER_TARGET),
    Fault.SEQUENCE: (Retry.ON_ANOTHER_TARGET,),
}
# A model is merged only if its requests may run again, so these are never denied it.
_PART_OF_MERGING = (Retry.IN_HALVES, Retry.AS_SENT, Retry.ALONE)


@dataclass(slots=True)
class Allowance:
    """What one request has left."""

    runs_again: bool = False
    merged: bool = False
    loads: int = _MAX_LOADS


class RetryPolicy:
    """A budget keeps second runs to a fraction of the traffic, so that they feed no overload."""

    def __init__(self) -> None:
        self._tokens = float(_RESERVE)

    def deposit(self) -> None:
        if self._tokens < _RESERVE:
            self._tokens = min(self._tokens + _PER_REQUEST, _RESERVE)

    def options(self, outcome: Outcome, left: Allowance) -> list[Retry]:
        """The retries that are safe and may help, best first."""
        may_run = not outcome.may_have_run or (left.runs_again and self._tokens >= 1)
        return [
            cure
            for fault in outcome.faults
            for cure in _CURES[fault]
            if may_run or (left.merged and cure in _PART_OF_MERGING)
            if left.loads or cure is not Retry.AFTER_A_LOAD
        ]

    def spend(self, retry: Retry, outcome: Outcome, left: Allowance) -> None:
        left.loads -= retry is Retry.AFTER_A_LOAD
        if outcome.may_have_run and not (left.merged and retry in _PART_OF_MERGING):
            left.runs_again = False
            self._tokens -= retry is not Retry.ALONE  # or bad input could use up the budget
