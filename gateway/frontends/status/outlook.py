"""The rule behind the first sentence: what one viewer's requests get, and would get. No I/O."""

import enum
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gateway.config.rollout import Aliases
from gateway.frontends.status.model_report import DEGRADED, SERVING
from gateway.routing.aliases import listed
from gateway.telemetry.events import Event
from gateway.telemetry.recent import STEP, STEPS, Count, Series, Traffic
from gateway.tensors.tensor import Array

_LEAST_BAD, _SOME, _NEARLY_ALL = 3, 0.1, 0.9
_ENOUGH = _LEAST_BAD / _SOME  # requests to judge by; for a rare caller they reach further back


class Outlook(enum.Enum):
    WORKS = enum.auto()
    PARTLY = enum.auto()
    FAILS = enum.auto()
    STARTS = enum.auto()


class Trouble(NamedTuple):
    """How many of the latest requests went wrong in one way."""

    bad: int
    requests: int
    lasted: float  # seconds

    @property
    def share(self) -> float:
        return self.bad / self.requests


class Lately(NamedTuple):
    """Each is None unless it is worth a word, and still goes on."""

    errors: Trouble | None = None
    overloaded: Trouble | None = None
    rate_limited: Trouble | None = None


def since_recovery(traffic: Traffic, well_since: Callable[[Series], float], now: float) -> Traffic:
    """Without the failures of steps that had ended when their series' model last became well."""
    since = np.array([well_since(series) for series in traffic.series])
    ends = (now // STEP + 1 - np.arange(traffic.steps.shape[1])[::-1]) * STEP
    steps, mended = traffic.steps.copy(), ends <= since[:, None]
    errors = steps[..., Count.ERRORS] * mended
    refusals = (steps[..., Count.REFUSALS] - steps[..., Count.RATE_LIMITED]) * mended
    steps[..., Count.ERRORS] -= errors
    steps[..., Count.REFUSALS] -= refusals
    steps[..., Count.REQUESTS] -= errors + refusals
    return replace(traffic, steps=steps)


def relapsed(events: Iterable[Event], now: float) -> set[tuple[str, str]]:
    """Names and versions that fell sick twice lately. Another recovery proves nothing.

    `events` are in order, and `now` is on their clock.
    """
    sick: set[tuple[str, str, str]] = set()
    outages = Counter[tuple[str, str, str]]()
    for event in events:
        if event.kind == "health" and event.model and event.at > now - STEP * STEPS:
            place = event.model, event.version, event.replica
            outages[place] += event.warning and place not in sick
            (sick.add if event.warning else sick.discard)(place)
    return {(name, version) for (name, version, _), count in outages.items() if count > 1}


def recovery_times(
    ready: Iterable[tuple[str, str, float]], aliases: Aliases
) -> Callable[[Series], float]:
    """`ready` has the name, version and start of each model that serves on a replica.

    The one that has served longest counts, since another's start mends nothing.
    """
    first: dict[tuple[str, str], float] = {}
    for name, version, since in sorted(ready, key=itemgetter(2), reverse=True):
        first[name, version] = first[name, ""] = since

    def well_since(series: Series) -> float:
        if series.model or not series.alias:
            return first.get((series.model, series.version), -np.inf)
        targets = {(each.model, each.version) for each in listed(aliases, series.alias)}
        return min((first[each] for each in targets if each in first), default=-np.inf)

    return well_since


def lately(steps: Array, step_age: float = 0, unmended: float = 0) -> Lately:
    """`steps` has a row of counts for each step, the current one last.

    `unmended` is for how many seconds the model has kept the state in which it last failed.
    Callers' own mistakes say nothing of the gateway, and are left out.
    """
    counts = steps[::-1].T
    limited, valid = counts[Count.RATE_LIMITED], counts[Count.REQUESTS] - counts[Count.INVALID]
    return Lately(
        _trouble(counts[Count.ERRORS], valid - limited, step_age, unmended),
        _trouble(counts[Count.REFUSALS] - limited, valid - limited, step_age),
        _trouble(limited, valid, step_age),
    )


def _trouble(bad: Array, requests: Array, step_age: float, unmended: float = 0) -> Trouble | None:
    """Both are by step, the current one first."""
    if not (ages := np.flatnonzero(bad).tolist()):
        return None
    last = ages[0]
    until = requests[last:]
    # A step that is older than two counts only for the requests that are still wanted.
    weights = np.clip((_ENOUGH - until.cumsum() + until) / np.maximum(until, 1), 0, 1)
    weights[:2] = 1
    span = int(np.flatnonzero(weights * bad[last:])[-1]) + 1
    count = round(weights @ bad[last:])
    total = round(requests[:last].sum() + (weights * until)[: max(span, 2)].sum())
    if count < max(_LEAST_BAD, _SOME * total) and not count == total > 1:
        return None

    # It is over once a few more should have come, unless nothing has worked or changed since.
    patience = max(_LEAST_BAD * span / count, 1)
    none_worked = requests[: last + 1].sum() == bad[last] and count >= _NEARLY_ALL * total
    if last > patience and not (none_worked and unmended > step_age + STEP * (last - 1)):
        return None
    first = last
    for age in ages:
        first = age if age - first <= patience else first
    return Trouble(count, total, step_age + STEP * first)


def outlook(state: str, got: Lately, is_starting: bool = False) -> Outlook:
    """Of a name that the viewer may call. Its `state` is what a request would get."""
    if is_starting:
        return Outlook.STARTS
    errors, refused = (each.share if each else 0 for each in (got.errors, got.overloaded))
    # A model may refuse nine requests in ten, and still answer as many as it can.
    if state not in SERVING or errors >= _NEARLY_ALL or errors + refused >= 1:
        return Outlook.FAILS
    return Outlook.PARTLY if state == DEGRADED or errors or refused else Outlook.WORKS


def overall(names: Collection[Outlook], whole: Lately) -> str:
    """`whole` is of the viewer's requests to all names, and those refused before they named one."""
    if names and not {Outlook.WORKS, Outlook.PARTLY}.intersection(names):
        return "down" if Outlook.FAILS in names else "starting"
    troubled = {Outlook.PARTLY, Outlook.FAILS}.intersection(names) or any(whole)
    return DEGRADED if troubled else "ok"
