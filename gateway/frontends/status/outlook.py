"""The rule behind the first sentence: what one viewer's requests get, and would get. No I/O."""

import enum
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gateway.frontends.status.model_report import DEGRADED, SERVING
from gateway.telemetry.recent import STEP, Count
from gateway.tensors.tensor import Array

_ENOUGH = 5  # requests to judge by; for a rare caller they reach further back
_LEAST_BAD, _SOME, _NEARLY_ALL = 3, 0.1, 0.9


class Outlook(enum.Enum):
    WORKS = enum.auto()
    PARTLY = enum.auto()
    FAILS = enum.auto()
    STARTS = enum.auto()


class Lately(NamedTuple):
    """The latest requests. Callers' own mistakes say nothing of the gateway, and are left out."""

    requests: int = 0
    errors: int = 0
    overloaded: int = 0
    rate_limited: int = 0
    seconds: int = 0
    bad_for: float = 0  # the seconds since every step has had an error or a refusal

    def share(self, bad: int) -> float:
        """0 if those are too few to speak of."""
        return bad / self.requests if bad >= max(_LEAST_BAD, _SOME * self.requests) else 0.0


def lately(steps: Array, step_age: float = 0) -> Lately:
    """`steps` has a row of counts for each step, the current one last."""
    recent = steps[::-1]
    requests = recent[:, Count.REQUESTS] - recent[:, Count.INVALID]
    if not len(used := np.flatnonzero(requests)):
        return Lately()
    reach = min(max(int(np.searchsorted(requests.cumsum(), _ENOUGH)), 1), int(used[-1])) + 1
    counts, total = recent[:reach].sum(axis=0), int(requests[:reach].sum())
    # A caller that has fallen silent, by its own pace, shows nothing of the present.
    if used[0] > max(2 * (reach - used[0]) / total, 1):
        return Lately()
    limited = int(counts[Count.RATE_LIMITED])
    overloaded = int(counts[Count.REFUSALS]) - limited
    is_bad = (recent[1:, Count.ERRORS] + recent[1:, Count.REFUSALS] > 0).tolist()
    bad_for = step_age + STEP * [*is_bad, False].index(False)
    return Lately(total, int(counts[Count.ERRORS]), overloaded, limited, reach * STEP, bad_for)


def outlook(state: str, got: Lately, is_starting: bool = False) -> Outlook:
    """Of a name that the viewer may call. Its `state` is what a request would get."""
    if is_starting:
        return Outlook.STARTS
    admitted = got._replace(requests=got.requests - got.rate_limited)
    if state not in SERVING or admitted.share(got.errors) >= _NEARLY_ALL:
        return Outlook.FAILS
    troubled = state == DEGRADED or admitted.share(got.errors) or admitted.share(got.overloaded)
    return Outlook.PARTLY if troubled else Outlook.WORKS


def overall(names: Collection[Outlook], own: Lately) -> str:
    """`own` is the viewer's tenant's traffic, to whichever name."""
    if names and not {Outlook.WORKS, Outlook.PARTLY}.intersection(names):
        return "down" if Outlook.FAILS in names else "starting"
    troubled = {Outlook.PARTLY, Outlook.FAILS}.intersection(names) or own.share(own.rate_limited)
    return DEGRADED if troubled else "ok"
