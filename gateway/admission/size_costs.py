"""What a request's size says about how long the model takes over it. No I/O.

Sizes are kept in classes, since cost need not be a line: attention grows with the square of a text.
While all requests are of one class, each has the weight 1, and nothing here has any effect.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from gateway.admission.job import Job, Permit

_FEWEST, _KEPT = 3, 12  # calls of each class
# A request gives way to later ones for so many times its own length, so that cheap ones pass. That
# grows with the share of jobs that are refused, when each costly one displaces many.
_GIVES_WAY, _MORE_WHEN_REFUSING = 3.0, 200.0
_REFUSALS_AMONG = 50  # recent jobs
# The costly classes share one part in so many of an instance's time, for turns at the front.
# Now and then one runs whatever the estimates say, or a wrong figure could shut its class out.
_TURN_EVERY, _TRIAL_EVERY = 8.0, 32.0
_COSTLY, _LONG = 1.5, 10.0  # times the cheapest class
_ROUND_TRIP = 0.005  # between two long calls the model may stand idle for so long


@dataclass(slots=True)
class _SizeClass:
    calls: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT))
    turn_at: float = 0.0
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
        self._refused = 0.0  # of recent jobs

    def count(self, refused: bool) -> None:
        """For each job that is decided."""
        self._refused += (refused - self._refused) / _REFUSALS_AMONG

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
        job.long = own.seconds > _LONG * max(cheapest, _ROUND_TRIP) and not job.model.mixes_requests
        lengths = _GIVES_WAY + _MORE_WHEN_REFUSING * self._refused
        job.gives_way = min(lengths * own.seconds, timeout / 2)
        if now > own.turn_at and not job.alone:
            job.gives_way, own.turn_at = -timeout, now + self._between_turns(own.seconds)
            if now > own.trial_at:
                job.committed, own.trial_at = True, now + _TRIAL_EVERY * own.seconds

    def _between_turns(self, seconds: float) -> float:
        cheapest, *others = sorted([each.seconds for each in self._known.values()])
        return _TURN_EVERY * seconds * max(sum(each > _COSTLY * cheapest for each in others), 1)

    def record(self, permit: Permit, seconds: float) -> None:
        job = permit.lead
        if permit.answered_after is None or job.alone or not (key := _class_of(job)):
            return
        own = self._seen[key]
        own.record(seconds)
        if job.gives_way < 0:  # if it was quicker than expected, the next may follow sooner
            own.turn_at = permit.granted_at + self._between_turns(seconds)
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
