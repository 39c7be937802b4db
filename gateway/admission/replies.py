"""Keeps a request from Triton until the budget has room for the reply that it is likely to get.

A request waits here with its permit. So the concurrency limit bounds this queue, and all other
requests stay in their model's queue, which orders them and refuses those that are too late.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.admission.budget import SMALL, ByteBudget, ByteClaim
from gateway.admission.entry import Outcome, QueueEntry
from gateway.errors import Overloaded
from gateway.tensors.json_reply import JSON_BYTES_PER_VALUE
from gateway.tensors.model import Model
from gateway.tensors.tensor import BYTES, DTYPES, Request

DECAY = 0.9  # what is left of a large reply in the forecast, after each smaller one
# While no size is known, this many requests go first. The others wait for one reply, but not for
# long, since a slow model would stand half idle.
_FIRST_REQUESTS, _FIRST_WAIT = 4, 1.0
_LONGEST_WAIT = 0.9  # of the time that is left, so that the caller gets a 429 and not a 504


@dataclass(eq=False, slots=True)
class ReplyForecast:
    """The memory that a reply takes, for the requests of one model, size and format."""

    queue: "ReplyQueue"
    size: float  # inf until it is known
    first: list[ByteClaim] = field(default_factory=list)  # those sent while it is not known
    first_sent_at: float = 0.0

    @property
    def needs_room(self) -> bool:
        return self.size > SMALL

    def learn(self, size: int) -> None:
        older = self.size * DECAY
        self.size = older if size < older < math.inf else size
        while self.first:
            if (claim := self.first.pop()).reply:
                claim.hold(claim.size, size)


@dataclass(eq=False, slots=True)
class _Waiter:
    claim: ByteClaim
    forecast: ReplyForecast
    outcome: Outcome


class ReplyQueue:
    def __init__(self, budget: ByteBudget, clock: Callable[[], float]) -> None:
        self._budget = budget
        self._clock = clock
        # By model and format, and then by the number of bits in the request's size.
        self._forecasts: defaultdict[tuple[str, bool], dict[int, ReplyForecast]] = defaultdict(dict)
        self._waiting: list[_Waiter] = []

    def forecast(self, model: Model, request: Request, binary: bool) -> ReplyForecast:
        by_size, bits = self._forecasts[model.name, binary], request.size.bit_length()
        if not (forecast := by_size.get(bits)):
            forecast = by_size[bits] = ReplyForecast(self, _size_in_config(model, request, binary))
        if forecast.size == math.inf:
            # Replies to other sizes of request show whether this one's will be small.
            scaled = [each.size * 2 ** max(bits - other, 0) for other, each in by_size.items()]
            if (most := max(filter(math.isfinite, scaled), default=math.inf)) <= SMALL / 2:
                forecast.learn(int(most))
        return forecast

    async def reserve(self, claim: ByteClaim, forecast: ReplyForecast, entry: QueueEntry) -> None:
        """Returns once the claim covers the reply. Raises if the deadline comes too near."""
        if entry.next_step:
            return  # new sequences may hold the room, while they wait in Triton for this one's slot
        outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.add(claim, forecast, outcome)
        if outcome.done():
            return
        try:
            async with asyncio.timeout((entry.deadline - self._clock()) * _LONGEST_WAIT):
                await outcome
        except TimeoutError:
            raise Overloaded(
                f'the gateway had no room in time for another reply of model "{claim.model}" '
                "(limits.max_queued_bytes); retry later, or allow more with X-Timeout-Ms",
                reason="bytes",
            ) from None

    def add(self, claim: ByteClaim, forecast: ReplyForecast, outcome: Outcome) -> None:
        self._waiting.append(_Waiter(claim, forecast, outcome))
        self._waiting.sort(key=lambda waiter: waiter.claim.priority)
        self.dispatch()

    def review(self) -> None:
        """Finds the slow callers, and hands out their room. Call it ten times a second."""
        self._budget.transfers.measure(self._clock())
        self.dispatch()

    def dispatch(self) -> None:
        """Within a model, no large reply passes another, or the largest would never find room."""
        waiting, full = [], set[str]()
        for waiter in self._waiting:
            if waiter.outcome.done():
                continue
            if self._grant(waiter.claim, waiter.forecast, full):
                waiter.outcome.set_result(None)
            else:
                waiting.append(waiter)
        self._waiting = waiting
        self._budget.on_release = self.dispatch if waiting else None

    def _grant(self, claim: ByteClaim, forecast: ReplyForecast, full: set[str]) -> bool:
        if forecast.size == math.inf:
            return self._grant_unknown(claim, forecast)
        if not forecast.needs_room:
            return True
        if claim.model not in full and claim.reserve_reply(int(forecast.size)):
            return True
        full.add(claim.model)
        return False

    def _grant_unknown(self, claim: ByteClaim, forecast: ReplyForecast) -> bool:
        now, forecast.first = self._clock(), [each for each in forecast.first if each.reply]
        if not forecast.first:
            forecast.first_sent_at = now
        if len(forecast.first) >= _FIRST_REQUESTS:
            return now >= forecast.first_sent_at + _FIRST_WAIT
        forecast.first.append(claim)
        claim.hold(claim.size, 1)  # marks it as unanswered, until it is released
        return True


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
