"""Whether a stage's figures let `to` go on, or roll it back. No I/O and no clock.

Each requirement becomes a count of bad requests, which may exceed `from`'s share by a margin. `to`
goes on once every count is within its margin. It is rolled back once one is outside by more than
chance explains. Between the two the stage lasts, so bad luck costs time and not the verdict.

Evidence is the logarithm of a likelihood ratio. The judge is asked again and again, and each look
is another chance to be misled. So its bars are far above those of a single test, and the
simulation in tests/rollouts/ holds them to the promised figures.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gateway.config.rollout import Rollout
from gateway.rollouts.tally import Durations, Side, Tally, count_above, quantile

_BAR = 10.0
# A broken version must go within a stage's first requests, which give few looks. So the bar for
# errors sinks towards the last of them, as in O'Brien and Fleming's test, while `from` is sound.
_FIRST_REQUESTS, _BAR_AT_FIRST = 20, 3.5
_SOUND_ERRORS, _SOUND_EARLIER = 0.05, 0.02
_BAR_AT_LAST = 3.0  # once more requests would settle nothing, which makes it a single look
_BAR_FOR_RECENT = 17.0  # a long stage has thousands of such stretches
_QUANTILES = {0.5: "median", 0.95: "95th percentile"}
_LATENCY_MARGIN = 0.02  # a share; without it a quantile between two clusters would never settle
_NOISE = 0.002  # seconds; the gateway cannot time a model more finely
_AMPLE, _AMPLE_AT_LEAST = 4, 0.1  # times, and seconds; Triton's own queue holds a few batches
_SETTLED, _SETTLED_AT_LEAST = 4, 100  # times the requests of the stage before, and requests
_WARM_UP = 0.1  # of a stage, before latency can roll it back


class Cause(enum.StrEnum):
    ERRORS = "errors"
    DISAGREEMENT = "disagreement"
    LATENCY = "latency"
    HEALTH = "health"


class Fault(NamedTuple):
    cause: Cause
    reason: str


class Excess(NamedTuple):
    """A requirement that the figures miss."""

    fault: Fault
    evidence: float


class Count(NamedTuple):
    bad: int
    all: int

    @property
    def share(self) -> float:
        return self.bad / self.all if self.all else 0.0


@dataclass(frozen=True, slots=True)
class Judge:
    """For one stage. `earlier` is what `from` did in the stage before."""

    rollout: Rollout
    weight: float
    earlier: Side

    def reference(self, tally: Tally) -> Side:
        """What `to` is held against."""
        return tally.old if self.weight < 100 and tally.old.requests else self.earlier

    def fault(self, tally: Tally, lasted: float) -> Fault | None:
        """Why `to` must be rolled back. The stage has `lasted` so many seconds."""
        new, rollout = tally.new, self.rollout
        if not tally.old.requests and self.weight < 100 and new.requests < _FIRST_REQUESTS:
            return None  # `from` is about to have figures
        is_warm = (
            new.requests >= rollout.step_requests and lasted >= _WARM_UP * rollout.step_ms / 1000
        )
        for fault, found in self._excesses(tally, latency=is_warm):
            if found >= (self._bar_for_errors(tally) if fault.cause is Cause.ERRORS else _BAR):
                return fault
        return None

    def _bar_for_errors(self, tally: Tally) -> float:
        old, earlier, requests = self.reference(tally), self.earlier, tally.new.requests
        is_sound = old.errors <= max(_SOUND_ERRORS * old.requests, 1)
        was_sound = earlier.errors <= _SOUND_EARLIER * earlier.requests
        if requests <= _FIRST_REQUESTS and is_sound and was_sound:
            return _BAR_AT_FIRST * _FIRST_REQUESTS / max(requests, _FIRST_REQUESTS / 2)
        return _BAR_AT_LAST if self._is_settled(tally) else _BAR

    def _is_settled(self, tally: Tally) -> bool:
        """The figures of the stage before do not grow, so in the end more requests show nothing."""
        enough = max(_SETTLED * self.earlier.requests, _SETTLED_AT_LEAST)
        return self.weight == 100 and self.earlier.requests > 0 and tally.new.requests >= enough

    def passes(self, tally: Tally, lasted: float) -> bool:
        rollout = self.rollout
        enough = tally.new.requests >= rollout.step_requests and lasted >= rollout.step_ms / 1000
        return enough and (self._is_settled(tally) or not self.doubt(tally))

    def doubt(self, tally: Tally) -> Fault | None:
        """A requirement that is missed so far, perhaps by chance."""
        return next((each.fault for each in self._excesses(tally, latency=True)), None)

    def watch(self, recent: Tally, tally: Tally) -> tuple[Fault | None, Tally]:
        """Finds a version that breaks late in a stage, which its good requests would hide.

        `recent` is what has come since it last did well. Returns what to keep of that, as in CUSUM.
        """
        if self.weight < 100 and not recent.old.requests:
            return None, recent  # the same callers may be about to reach `from`
        old = recent.old if self.weight < 100 else self.earlier
        found = list(self._wrong_answers(recent, old, self.reference(tally)))
        fault = next((each.fault for each in found if each.evidence >= _BAR_FOR_RECENT), None)
        return fault, recent if found else Tally()

    def errors(self, side: Side, usual: Side) -> Count:
        """A caller's deadline counts only if it left ample time by what is `usual` for `from`."""
        slow = side.unanswered and quantile(usual.ran, 0.99)
        ample = slow and max(_AMPLE * self._allowed(slow), _AMPLE_AT_LEAST)
        late = count_above(side.unanswered, ample) if ample else 0
        return Count(side.errors + late, side.requests + late)

    def _allowed(self, seconds: float) -> float:
        return seconds * self.rollout.require.latency_ratio

    def _excesses(self, tally: Tally, latency: bool) -> Iterator[Excess]:
        old = self.reference(tally)
        yield from self._wrong_answers(tally, old, old)
        if latency:
            yield from self._slowness(old, tally.new)

    def _wrong_answers(self, tally: Tally, old: Side, usual: Side) -> Iterator[Excess]:
        require = self.rollout.require
        ours, theirs = self.errors(tally.new, usual), self.errors(old, usual)
        if found := evidence(ours, theirs, require.extra_errors):
            reason = f"to failed {ours.bad} of {ours.all} requests"
            reason += f", and from {theirs.bad} of {theirs.all}" * bool(theirs.all)
            yield Excess(Fault(Cause.ERRORS, reason), found)
        differing = Count(tally.disagreed, tally.compared)
        if found := evidence(differing, Count(0, 0), 1 - require.agreement):
            reason = f"{differing.bad} of {differing.all} answers disagreed: {tally.difference}"
            yield Excess(Fault(Cause.DISAGREEMENT, reason), found)

    def _slowness(self, old: Side, new: Side) -> Iterator[Excess]:
        """More load makes batches longer, and less makes them dearer. A slow model is both."""
        for share, name in _QUANTILES.items():
            ran = self._slower(old.ran, new.ran, share, _NOISE)
            if found := ran and min(ran, self._slower(old.cost, new.cost, share, 0.0)):
                ours, theirs = (1000 * (quantile(side.ran, share) or 0) for side in (new, old))
                reason = f"the {name} of to is {_ms(ours)} ms, and that of from {_ms(theirs)} ms"
                yield Excess(Fault(Cause.LATENCY, reason), found)

    def _slower(self, old: Durations, new: Durations, share: float, noise: float) -> float:
        if not (usual := quantile(old, share)):
            return 0.0
        limit = max(self._allowed(usual), usual + noise)
        ours = Count(count_above(new, limit), sum(new.values()))
        total = sum(old.values())
        return evidence(ours, Count(math.floor(total * (1 - share)), total), _LATENCY_MARGIN)


def evidence(ours: Count, theirs: Count, margin: float) -> float:
    """How strongly our share exceeds theirs by more than the margin. 0 if it does not at all.

    With no counts of theirs, their share is taken to be 0.
    """
    if ours.share - theirs.share <= margin + 1e-12:
        return 0.0

    # The likeliest two shares that are only the margin apart, as in Farrington and Manning's test.
    low, high = theirs.share, ours.share - margin if theirs.all else 0.0
    for _ in range(12 if high else 0):
        base = (low + high) / 2
        rises = _slope(ours, base + margin) + _slope(theirs, base) > 0
        low, high = (base, high) if rises else (low, base)
    base = (low + high) / 2
    as_seen = _likelihood(ours, ours.share) + _likelihood(theirs, theirs.share)
    return max(as_seen - _likelihood(ours, base + margin) - _likelihood(theirs, base), 1e-9)


def _slope(count: Count, share: float) -> float:
    return (count.bad - count.all * share) / (share * (1 - share))


def _likelihood(count: Count, share: float) -> float:
    parts = (count.bad, share), (count.all - count.bad, 1 - share)
    return sum(n * (math.log(chance) if chance > 0 else -math.inf) for n, chance in parts if n)


def _ms(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}"
