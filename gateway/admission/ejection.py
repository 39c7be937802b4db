"""Takes a replica out of use when it fails the requests that another one serves. No I/O.

Failures alone prove nothing, because a caller's bad input fails everywhere. So after a few in a
row, each failed request is run on another replica too. Only if it succeeds there does it count.
"""

from dataclasses import dataclass, field

_FAILURES_BEFORE_COMPARING = 2  # a request that breaks its replica must not get to break the next
_PROOFS = 3
# After a request has failed on both replicas, none is compared for a while. That while grows, so
# that a caller's bad requests hardly ever run twice.
_FIRST_REST, _LONGEST_REST = 0.1, 1.0
_FIRST_EJECTION, _LONGEST_EJECTION = 2.0, 60.0
_FORGIVEN_AFTER = 60.0


@dataclass(slots=True)
class _Streak:
    """Failed executions with no success between them. One execution may fail a whole batch."""

    length: int = 0
    last_at: float = 0.0
    proven: set[int] = field(default_factory=set)  # those whose request succeeded elsewhere


Comparison = tuple[_Streak, int]


class Ejection:
    """For one version of a model on one replica."""

    def __init__(self) -> None:
        self.until = 0.0  # the replica gets requests before then only if no other can take them
        self.streak: _Streak | None = None
        self._duration = 0.0  # of the last ejection
        self._on_trial = False  # it has served nothing since then
        self._rest = self._resting_until = 0.0

    @property
    def failing(self) -> bool:
        """Its last request failed. To compare with such a replica would show little."""
        return self.streak is not None

    def succeeded(self, now: float) -> None:
        self.streak, self._on_trial = None, False
        self.until = min(self.until, now)

    def failed(self, sent_at: float, now: float) -> Comparison | None:
        """If this returns a comparison, run the request elsewhere, and report it to `compared`."""
        streak = self.streak = self.streak or _Streak()
        if sent_at >= streak.last_at:  # one that was sent earlier may have been in the same batch
            streak.length, streak.last_at = streak.length + 1, now
        suspect = self._on_trial or streak.length > _FAILURES_BEFORE_COMPARING
        return (streak, streak.length) if suspect and now >= self._resting_until else None

    def compared(self, comparison: Comparison, served_elsewhere: bool, now: float) -> float:
        """Returns the seconds for which this has ejected the replica, or 0."""
        streak, execution = comparison
        if not served_elsewhere:
            if streak is not self.streak and now < self._resting_until:
                return 0.0  # another request of the same batch has said so
            # Bad input is about, and may have failed the other requests of its batch as well.
            streak.proven.clear()
            again = now - self._resting_until < _FORGIVEN_AFTER
            self._rest = min(2 * self._rest, _LONGEST_REST) if again and self._rest else _FIRST_REST
            self.streak, self._resting_until = _Streak(), now + self._rest
            return 0.0
        streak.proven.add(execution)
        proven = self._on_trial or len(streak.proven) >= _PROOFS
        if not proven or streak is not self.streak or now < self.until:
            return 0.0
        repeated = self._duration and (self._on_trial or now - self.until < _FORGIVEN_AFTER)
        self._duration = min(2 * self._duration, _LONGEST_EJECTION) if repeated else _FIRST_EJECTION
        self.until, self.streak, self._on_trial = now + self._duration, _Streak(), True
        return self._duration
