"""Decides what follows a request that failed. No I/O."""

import enum
from dataclasses import dataclass

from gateway.batch.target import Target
from gateway.errors import SHARED_BATCH

LOST = "connection_lost"
_REFUSALS_BEFORE_HALVING = 3
_MOST_NOT_FOUND = 30  # about a minute, in which a restarted Triton loads its models
_MOST_RUNS = {"model_error": 2, "deadline_exceeded": 2}
_MOST_RUNS_OTHERWISE = 4
_LONGEST_PAUSE = 30.0


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    code: str
    status: int = 0  # 0 with no reply
    reached_triton: bool = False
    retry_after: float = 1.0

    @property
    def is_refusal(self) -> bool:
        """KServe's routes pass on the status that a model gives its own error."""
        return self.status in (404, 408, 429, 503) and self.code != "model_error"


class Next(enum.Enum):
    WAIT = enum.auto()  # it did not run, so send it again
    HALVE = enum.auto()  # one of its rows may be at fault
    REPEAT = enum.auto()  # it failed by itself, perhaps only for the moment
    ISOLATE = enum.auto()  # another request may be at fault, so send it with none beside it
    REPORT = enum.auto()
    MAY_HAVE_RUN = enum.auto()  # report that
    STOP = enum.auto()  # every other request would fail too


class Retries:
    """The history of one request."""

    def __init__(self, target: Target, rows: int, repeats_errors: bool = True) -> None:
        self._target, self._shared, self._repeats_errors = target, rows > 1, repeats_errors
        self._refusals = self._not_found = self._runs = 0

    def after(self, failure: Failure) -> Next:
        self._not_found += failure.status == 404
        if failure.status in (401, 403, 405) or self._not_found > _MOST_NOT_FOUND:
            return Next.STOP
        if failure.is_refusal:
            if failure.reached_triton and self._target.runs_in_parts and not self._target.retry:
                return Next.MAY_HAVE_RUN
            self._refusals += failure.code == "overloaded"
            too_many = self._shared and self._refusals >= _REFUSALS_BEFORE_HALVING
            return Next.HALVE if too_many else Next.WAIT
        if self._shared:
            return Next.HALVE
        if 400 <= failure.status < 500:
            return Next.REPORT
        if not self._target.retry:
            return Next.REPORT if failure.code == "model_error" else Next.MAY_HAVE_RUN
        self._runs += 1
        most = _MOST_RUNS.get(failure.code, _MOST_RUNS_OTHERWISE)
        if self._runs >= most:
            return Next.REPORT
        ran_alone = failure.code == "model_error" and SHARED_BATCH not in failure.message
        if not ran_alone:
            return Next.ISOLATE
        return Next.REPEAT if self._repeats_errors else Next.REPORT

    def pause(self, failure: Failure) -> float:
        return 2.0 if failure.status == 404 else min(failure.retry_after, _LONGEST_PAUSE)
