"""Predicts the memory that a reply will take, so that a large one gets room first. No I/O."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from gateway.admission.budget import SMALL, ByteClaim
from gateway.tensors.json_reply import JSON_BYTES_PER_VALUE, json_size
from gateway.tensors.model import Model
from gateway.tensors.tensor import BYTES, DTYPES, Reply, Request

DECAY = 0.9  # what is left of a large reply in the forecast, after each smaller one
LONGEST_WAIT = 0.9  # of a request's time, so that it gets a 429 and not a 504
# While no size is known, this many requests go first. The others wait for one reply, but not for
# long, since a slow model would stand half idle.
_FIRST_REQUESTS, _FIRST_WAIT = 4, 1.0


@dataclass(eq=False, slots=True)
class ReplyForecast:
    """For the requests of one model, size and format."""

    size: float  # inf until it is known
    binary: bool = True
    needs_room: bool = field(init=False)
    _first: list[ByteClaim] = field(default_factory=list)  # those sent while it is not known
    _first_sent_at: float = 0.0

    def __post_init__(self) -> None:
        self.needs_room = self.size > SMALL

    def learn(self, size: int) -> None:
        older = self.size * DECAY
        self.size = older if size < older < math.inf else size
        self.needs_room = self.size > SMALL
        while self._first:
            if (room := self._first.pop()).reply:
                room.hold(0, size)

    def learn_first(self, reply: Reply) -> None:
        """The requests behind it need not wait until it is encoded."""
        if self.size == math.inf:
            self.learn(reply.size + (0 if self.binary else sum(map(json_size, reply.outputs))))

    def reserve(self, request: ByteClaim, now: float) -> ByteClaim | None:
        """The room for the request's reply, if there is any."""
        room = request.another()
        if self.size < math.inf:
            return room if room.reserve_reply(int(self.size)) else None
        self._first = [each for each in self._first if each.reply]
        if not self._first:
            self._first_sent_at = now
        if len(self._first) >= _FIRST_REQUESTS:
            return room if now >= self._first_sent_at + _FIRST_WAIT else None
        self._first.append(room)
        room.hold(0, 1)  # marks it as unanswered, until it is released
        return room


class ReplyForecasts:
    def __init__(self) -> None:
        # By model and format, and then by the number of bits in the request's size.
        self._known: defaultdict[tuple[str, bool], dict[int, ReplyForecast]] = defaultdict(dict)

    def of(self, model: Model, request: Request, binary: bool) -> ReplyForecast:
        by_size, bits = self._known[model.name, binary], request.size.bit_length()
        if not (forecast := by_size.get(bits)):
            forecast = ReplyForecast(_size_in_config(model, request, binary), binary)
            by_size[bits] = forecast
        if forecast.size == math.inf:
            # Replies to other sizes of request show whether this one's will be small.
            scaled = [each.size * 2 ** max(bits - other, 0) for other, each in by_size.items()]
            if (most := max(filter(math.isfinite, scaled), default=math.inf)) <= SMALL / 2:
                forecast.learn(int(most))
        return forecast


def _size_in_config(model: Model, request: Request, binary: bool) -> float:
    """inf if the size of an output varies."""
    size = 0
    for name in request.outputs or model.outputs:
        spec = model.outputs[name]
        if spec.datatype == BYTES or -1 in spec.dims:
            return math.inf
        each = DTYPES[spec.datatype].itemsize + (0 if binary else JSON_BYTES_PER_VALUE)
        size += each * math.prod(spec.dims) * (request.rows if spec.batched else 1)
    return size
