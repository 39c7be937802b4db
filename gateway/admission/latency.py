"""How long a model takes to answer while callers are waiting for it."""

_ENOUGH = 3
_FORGET_AFTER = 5.0


class LatencyEstimate:
    """Only calls that end with others queued count: an idle model says nothing of its rate."""

    def __init__(self) -> None:
        self._mean = self._spread = 0.0
        self._samples = 0
        self._updated = self._began = 0.0

    def record(self, seconds: float, concurrency: int, now: float) -> None:
        if now - seconds - self._updated > self._shelf_life():
            self._samples = 0
        if not self._samples:
            self._mean, self._spread, self._began = seconds, 0.0, now - seconds
        self._samples += 1
        # A whole batch ends at once, and should weigh no more than one call of a plain model.
        weight = 1 / min(self._samples, max(4, concurrency))
        error = seconds - self._mean
        self._mean += weight * error
        self._spread += weight * (abs(error) - self._spread)
        self._updated = now

    def known(self, now: float) -> bool:
        return self._samples >= _ENOUGH and now - self._updated <= self._shelf_life()

    @property
    def horizon(self) -> float:
        """How far ahead it can be trusted: the first moments of a flood are not typical."""
        return 10 * (self._updated - self._began)

    def _shelf_life(self) -> float:
        return _FORGET_AFTER + 2 * self._mean

    @property
    def usual(self) -> float:
        return self._mean

    @property
    def slow(self) -> float:
        """A time that few calls exceed."""
        return self._mean + 2 * self._spread
