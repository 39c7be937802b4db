"""How long one replica takes over one model's calls. No I/O.

A call's time grows with its position: the batch items inside Triton once it has joined them. So
each call is kept with its position, and every estimate is scaled to the position in question.
"""

from collections import deque
from itertools import islice

from gateway.admission.job import Permit

_KEPT = 1024
_FEWEST, _MOST = 5, 32  # calls that count as recent
_MIN_SAMPLES = 3
_YOUNG = 3  # until there are this many times the recent calls, the quickest are believed
_FORGET_AFTER = 2.0  # seconds, besides twice the time of a call
_RESTED_AFTER = 1.0
_SUMMARISE_EVERY = 0.01


class LatencyEstimate:
    def __init__(self) -> None:
        # Newest first: seconds to the first response, seconds to the end, and the position.
        # The two times differ only for a stream.
        self._calls: deque[tuple[float, float, int]] = deque(maxlen=_KEPT)
        self._gaps: deque[tuple[float, float]] = deque(maxlen=_KEPT)  # busy seconds, and work
        self._unseen = 0  # calls that the summary lacks
        self._summarised_at = self._expires = 0.0
        self._loaded_since = self._loaded_at = self._loaded_expires = 0.0
        self._ahead = 0.0
        self.bound = 0.0  # seconds that no estimate exceeds; it spares most requests the rest
        self.silent_since = 0.0  # when a call last ended, or was sent to an idle replica

        # Of the recent calls, in seconds for each position.
        self._usual = self._slow = self._held = 0.0

    def resume(self, now: float) -> None:
        """A call is sent to an idle replica."""
        self.forget_if_rested(now)
        self.silent_since = now

    def forget_if_rested(self, now: float) -> None:
        """For an idle replica. After a rest, whatever slowed it may have gone."""
        if now - self.silent_since > _RESTED_AFTER:
            self._expires = self._loaded_expires = min(self._expires, now - _RESTED_AFTER)

    def record(self, permit: Permit, answer: float, position: int, busy: float, now: float) -> None:
        """`busy` is the share of the permits that was in use, or 1 under a backlog."""
        held, items = now - permit.granted_at, permit.work
        answer /= permit.stretch
        if now - held > self._expires:
            self._calls.clear()
            self._gaps.clear()
        self._calls.appendleft((answer, held / permit.stretch, position))
        gap = now - self.silent_since
        self._gaps.appendleft((busy * (gap if gap < held else held), items))
        self._unseen, self.silent_since = self._unseen + 1, now
        self.bound = 3 * answer if 3 * answer > self.bound else 0.99 * self.bound
        if (expires := now + _FORGET_AFTER + 2 * held) > self._expires:
            self._expires = expires

    def was_under_load(self, since: float, now: float) -> None:
        """The last call met a backlog. Only then does a model show its rate."""
        if since > self._loaded_expires:
            self._loaded_since = since
        self._loaded_at, self._loaded_expires = now, self._expires

    def summarise(self, ahead: float, concurrency: int, now: float) -> None:
        """Call this before reading an estimate. `ahead` is what others have inside Triton."""
        if not self._unseen or (
            now - self._summarised_at < _SUMMARISE_EVERY and self._unseen < len(self._calls) // 2
        ):
            return
        self._unseen, self._summarised_at, self._ahead = 0, now, ahead
        count = min(max(concurrency, _FEWEST), _MOST)
        recent = list(islice(self._calls, count))
        answers = sorted([answer / (ahead + position) for answer, _, position in recent])
        median = answers[(len(answers) - 1) // 2]
        if len(self._calls) > _YOUNG * count:
            # A rare costly request says nothing of the next one, so these are not means.
            self._usual, self._slow = median, answers[len(answers) * 9 // 10]
            self._held = sum([call[1] for call in recent]) / sum([ahead + c[2] for c in recent])
        else:  # a burst's first batches are not full, and reading the burst delays their answers
            self._usual, self._slow = answers[0], median
            self._held = min([held / (ahead + position) for _, held, position in self._calls])

    def known(self, now: float) -> bool:
        """Whether there is enough to refuse a request on."""
        return len(self._calls) >= _MIN_SAMPLES and now <= self._expires

    def expired(self, now: float) -> bool:
        return now > self._expires

    def usual(self, position: int) -> float:
        """The median time to the first response. 0 if nothing has been measured."""
        return self._usual * (self._ahead + position)

    def slow(self, position: int) -> float:
        """A time to the first response that few calls exceed."""
        return self._slow * (self._ahead + position)

    def held(self, position: int) -> float:
        """The mean time for which a call holds its permit."""
        return self._held * (self._ahead + position)

    def seconds_per_item(self, calls: int) -> float:
        """The rate at which so many calls have ended, as if the replica had been kept busy."""
        seconds, items = zip(*islice(self._gaps, calls), strict=True)
        return float(sum(seconds) / max(sum(items), 1))

    def seconds_under_load(self, now: float) -> float:
        return self._loaded_at - self._loaded_since if now <= self._loaded_expires else 0.0
