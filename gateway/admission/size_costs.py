"""What a request's size says about how long the model takes over it. No I/O.

Sizes are kept in classes, since cost need not be a line: attention grows with the square of a text.
While all requests are of one class, each has the weight 1, and nothing here has any effect.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from gateway.admission.job import Job, Permit

_FEWEST, _KEPT = 3, 12  # calls of each class
# A request gives way to later ones for so many times its own length, so that cheap ones pass.
# It keeps half of its time, so that it is served while the load fits.
_GIVES_WAY = 30.0
# A costly request goes first again after so many times its length. Now and then it is also run
# whatever the estimates say, or a wrong figure could shut its class out for ever.
_TURN_EVERY, _TRIAL_EVERY = 8.0, 32.0
_COSTLY = 1.5  # times the cheapest class


@dataclass(slots=True)
class _SizeClass:
    calls: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT))
    trial_at: float = 0.0
    _seconds: float = 0.0

    def record(self, seconds: float) -> None:
        self.calls.append(max(seconds, 1e-6))
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """A quick one, since the others include waits, and costlier requests in their batch."""
        self._seconds = self._seconds or sorted(self.calls)[len(self.calls) // 4]
        return self._seconds


class SizeCosts:
    def __init__(self) -> None:
        self._seen: defaultdict[int, _SizeClass] = defaultdict(_SizeClass)
        self._known: dict[int, _SizeClass] = {}  # the first is the unit of weight
        self._turn_at = 0.0

    def weigh(self, job: Job, now: float) -> None:
        """Sets its weight, and when it is due. One of unknown cost is taken to be cheap."""
        if len(self._known) < 2:
            return
        unit = next(iter(self._known.values())).seconds
        cheapest = min([each.seconds for each in self._known.values()])
        job.weight = cheapest / unit
        if not (own := self._known.get(key := _class_of(job))):
            return
        job.weight = own.seconds / unit
        if own.seconds <= _COSTLY * cheapest:
            return
        job.size_class, timeout = key, job.deadline - now
        job.gives_way = min(_GIVES_WAY * own.seconds, timeout / 2)
        if now > self._turn_at and not job.alone:
            job.gives_way, self._turn_at = -timeout, now + _TURN_EVERY * own.seconds
            if now > own.trial_at:
                job.committed, own.trial_at = True, now + _TRIAL_EVERY * own.seconds

    def record(self, permit: Permit, seconds: float) -> None:
        job = permit.lead
        if permit.answered_after is None or job.alone or not (key := _class_of(job)):
            return
        own = self._seen[key]
        own.record(seconds)
        if job.gives_way < 0:  # if it was quicker than expected, the next may follow sooner
            self._turn_at = permit.granted_at + _TURN_EVERY * seconds
            own.trial_at = permit.granted_at + _TRIAL_EVERY * seconds
        if len(own.calls) == _FEWEST:
            self._known[key] = own


def _class_of(job: Job) -> int:
    """By the bytes of one item, in steps of the square root of two. 0 if size says nothing."""
    model = job.model
    if job.probe or model.decoupled or model.sequence_slots:
        return 0
    by_row = model.mixes_requests or job.merge_key is not None
    return ((job.size // job.rows if by_row else job.size) ** 2).bit_length()
