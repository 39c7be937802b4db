"""How long one replica takes over one model's calls. No I/O.

A call's time grows with its position: the batch items inside Triton once it has joined them. So
each call is kept with its position, and every estimate is scaled to the position in question.
"""

from collections import deque
from itertools import islice

_KEPT = 1024
_FEWEST, _MOST = 5, 32  # calls that count as recent
_MIN_SAMPLES = 3
_YOUNG = 3  # until there are this many times the recent calls, the quickest gives the rate
_FORGET_AFTER = 2.0  # seconds, besides twice the time of a call
_RESTED_AFTER = 1.0
_SUMMARISE_EVERY = 0.01


class LatencyEstimate:
    def __init__(self) -> None:
        # Newest first: seconds to the first response, seconds to the end, and the position.
        # The two times differ only for a stream.
        self._calls: deque[tuple[float, float, int]] = deque(maxlen=_KEPT)
        self._unseen = 0  # calls that the summary lacks
        self._summarised_at = self._expires = 0.0
        self._loaded_since = self._loaded_at = self._loaded_expires = 0.0
        self._ahead = 0.0
        self.silent_since = 0.0  # when a call last ended, or was sent to an idle replica

        # Of the recent calls, in seconds for each position.
        self._usual = self._slow = self._held = 0.0

    def resume(self, now: float) -> None:
        """A call is sent to an idle replica. After a rest, whatever slowed it may have gone."""
        if now - self.silent_since > _RESTED_AFTER:
            self._expires = self._loaded_expires = min(self._expires, now - _RESTED_AFTER)
        self.silent_since = now

    def record(self, answer: float, held: float, position: int, loaded: bool, now: float) -> None:
        """`loaded`: the model had a backlog. Only then does it show its rate."""
        if now - held > self._expires:
            self._calls.clear()
        self._calls.appendleft((answer, held, position))
        self._unseen, self.silent_since = self._unseen + 1, now
        expires = self._expires = max(self._expires, now + _FORGET_AFTER + 2 * held)
        if loaded:
            if now - held > self._loaded_expires:
                self._loaded_since = now - held
            self._loaded_at, self._loaded_expires = now, expires

    def summarise(self, ahead: float, concurrency: int, now: float) -> None:
        """Call this before reading an estimate. `ahead` is what others have inside Triton."""
        if not self._unseen or (
            now - self._summarised_at < _SUMMARISE_EVERY and self._unseen < len(self._calls) // 2
        ):
            return
        self._unseen, self._summarised_at, self._ahead = 0, now, ahead
        count = min(max(concurrency, _FEWEST), _MOST)
        recent = islice(self._calls, count)
        answers = sorted([answer / (ahead + position) for answer, _, position in recent])
        # A rare costly request says nothing of the next one, so these are not means.
        self._usual, self._slow = answers[(len(answers) - 1) // 2], answers[len(answers) * 9 // 10]
        if len(self._calls) > _YOUNG * count:
            self._held = self._mean_held(count)
        else:  # a burst's first batches are not full, and reading the burst delays their answers
            self._held = min([held / (ahead + position) for _, held, position in self._calls])

    def known(self, now: float) -> bool:
        """Whether there is enough to refuse a request on."""
        return len(self._calls) >= _MIN_SAMPLES and now <= self._expires

    def age(self, now: float) -> float:
        """Above 0 once the estimate has expired."""
        return now - self._expires

    def usual(self, position: int) -> float:
        """The median time to the first response. 0 if nothing has been measured."""
        return self._usual * (self._ahead + position)

    def slow(self, position: int) -> float:
        """A time to the first response that few calls exceed."""
        return self._slow * (self._ahead + position)

    def held(self, position: int, calls: int) -> float:
        """The mean time for which each of the next `calls` will hold its permit.

        A long queue is judged by as many past calls, so that a few costly ones do not count for
        all. The recent calls count if they were quicker: then the model has sped up.
        """
        mean = min(self._held, self._mean_held(calls)) if calls > _FEWEST else self._held
        return mean * (self._ahead + position)

    def seconds_under_load(self, now: float) -> float:
        return self._loaded_at - self._loaded_since if now <= self._loaded_expires else 0.0

    def _mean_held(self, count: int) -> float:
        _, held, positions = zip(*islice(self._calls, count), strict=True)
        return float(sum(held) / (sum(positions) + self._ahead * len(held)))
