"""How long a model takes to answer while callers are waiting for it."""

_MIN_SAMPLES = 3
_FORGET_AFTER = 5.0


class LatencyEstimate:
    """Only calls that end while others are queued count. An idle model does not show its rate."""

    def __init__(self) -> None:
        self._mean = self._deviation = 0.0
        self._samples = 0
        self._updated = self._began = 0.0

    def record(self, seconds: float, concurrency: int, now: float) -> None:
        if now - seconds - self._updated > self._max_age():
            self._samples = 0
        if not self._samples:
            self._mean, self._deviation, self._began = seconds, 0.0, now - seconds
        self._samples += 1
        # All calls in a batch end together. Between them they should weigh no more than one call of
        # a model that does not batch.
        weight = 1 / min(self._samples, max(4, concurrency))
        error = seconds - self._mean
        self._mean += weight * error
        self._deviation += weight * (abs(error) - self._deviation)
        self._updated = now

    def known(self, now: float) -> bool:
        return self._samples >= _MIN_SAMPLES and now - self._updated <= self._max_age()

    @property
    def horizon(self) -> float:
        """The longest wait that the estimate is trusted to predict.

        It grows with the time measured so far, because the start of a burst is not typical.
        """
        return 10 * (self._updated - self._began)

    def _max_age(self) -> float:
        return _FORGET_AFTER + 2 * self._mean

    @property
    def usual(self) -> float:
        return self._mean

    @property
    def slow(self) -> float:
        """A time that few calls exceed."""
        return self._mean + 2 * self._deviation
