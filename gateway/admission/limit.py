"""The adaptive limit on how much of a model's work one worker has inside one Triton. No I/O.

The limit should keep the model's batches full, and no more. A request that waits inside Triton
can be neither reordered nor dropped.

The signal is Triton's own queue time, divided by the time of one execution. A ratio of about 1
means that the next batch is ready just as this one ends. Latency would be a misleading signal,
because with dynamic batching it rises together with throughput.

Shrinking helps only while the queue is ours. So the limit stops at two batches for each instance,
and rises beside other clients that keep more there. Both give way to callers with short deadlines.
"""

import math
from dataclasses import dataclass

from gateway.admission.other_clients import OtherClients
from gateway.tensors.model import Model, Timing

DEFAULT_LIMIT = 256
_MOST_BESIDE_OTHERS = 4096
_GROW_BELOW, _SHRINK_ABOVE = 1.25, 2.5  # queue time, as a multiple of the execution time
# Extra seconds of queue time. A fast model needs more than one batch queued in Triton, to stay busy
# during the round trip to the gateway.
_ROUND_TRIP = 0.005
_SHARE_OF_TIMEOUT = 0.6  # what a request may spend inside Triton, where the limit decides that
_TIMEOUT_REMEMBERED = 5.0
_HANDS_OVER_WITHIN = 0.01  # a decoupled model this quick leaves its streams to an engine


@dataclass(frozen=True, slots=True)
class OtherWorkers:
    """What this gateway's other workers have for the same model and replica."""

    load: int = 0
    waiting: int = 0  # how many of them have callers in their queue


class ConcurrencyLimit:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.value = 2 * (model.sequence_slots or model.capacity + model.decoupled)
        self.parallel = model.capacity  # the batch items that need not wait for each other
        # For two kinds of model, queue time does not show how busy they are. In a stateful model, a
        # new sequence queues until another one ends. An engine, such as vLLM, is a decoupled model
        # that does its own batching. Their calls run side by side, up to a fixed limit.
        self.side_by_side = model.sequence_slots > 0
        self.narrowed = False  # it is below that, so that tenants can take turns
        self.others = OtherClients()
        self.workers = OtherWorkers()
        self.was_reached = False  # it has held something back since it was last adapted
        self._needed = self.value  # to keep the model busy
        self._ceiling = max(DEFAULT_LIMIT, 4 * self.value)
        self._delay = model.batch_delay + _ROUND_TRIP
        self.latest = math.inf  # the seconds that the last call took
        self._matching = False
        self._shortest, self._shortest_at = math.inf, 0.0  # of callers' recent timeouts
        self._possible = 0.0  # no limit of ours could meet a timeout shorter than this

    @property
    def ahead(self) -> float:
        """The batch items that a call waits behind, and that are not this worker's."""
        return 0.0 if self.side_by_side else self.others.load + self.workers.load

    def position(self, load: int) -> int:
        """What a call's time grows with. `load` is this worker's, and includes the call."""
        return 1 if self.side_by_side else load if load > self.parallel else self.parallel

    def shows_rate(self, load: int) -> bool:
        """Whether a call under this load shows how quickly the model works through a queue."""
        return self.side_by_side if self.model.decoupled else load >= 2 * self.parallel

    def note_timeout(self, timeout: float, now: float) -> None:
        if self._possible < timeout <= 1.1 * self._shortest:  # equal timeouts arrive a little apart
            self._shortest, self._shortest_at = timeout, now

    def streams_running(self, count: int) -> None:
        """More streams respond at once than the model has instances: it is an engine."""
        if count > self.model.capacity + 1 and not self.model.sequence_slots:
            self.side_by_side, self.value = True, max(self.value, min(4 * count, DEFAULT_LIMIT))

    def adapt_to_streams(self, timing: Timing | None, ours: float, load: int, streams: int) -> None:
        """Tells an engine from a decoupled model whose streams each hold an instance."""
        crowd = self.model.capacity + 1
        if self.model.sequence_slots or not (ours or load):
            return
        if not timing:  # an engine may keep silent until a stream's only response
            is_engine = self.side_by_side or (self.was_reached and not streams)
        elif timing.execution < _HANDS_OVER_WITHIN or streams > crowd:
            is_engine = True
        elif timing.queue > timing.execution:
            is_engine = False
        else:
            is_engine = self.side_by_side or (ours > crowd and timing.queue < timing.execution / 4)
        self.side_by_side = is_engine
        if is_engine:
            self.value = max(self.value, DEFAULT_LIMIT)

    def narrow_for_sequences(self, timing: Timing, load: int) -> None:
        """It limits only first steps. A later one that was held back could idle out in Triton."""
        most, batch = 2 * self.model.sequence_slots, self.model.max_batch or 1
        if timing.queue > _SHRINK_ABOVE * timing.execution + self._delay:
            self.value = min(
                max(min(self.value, load) // 2, 2 * batch * self.model.instances), most
            )
        else:
            self.value = min(self.value + math.ceil(self.value / 2), most)
        self.narrowed = self.value < most

    def adapt(self, timing: Timing | None, ours: float, cost: float, now: float) -> None:
        """Called after each poll. `ours` is the load that the calls in `timing` found, in items."""
        was_reached, self.was_reached = self.was_reached, False
        if self.side_by_side:
            return
        if timing:
            self.others.update(timing, ours, cost, self._matching, now)
            self._follow(timing, ours, was_reached, now)
        elif not ours:
            self.others.idle(now)

    def _follow(self, timing: Timing, ours: float, was_reached: bool, now: float) -> None:
        low = _GROW_BELOW * timing.execution + self._delay
        high = _SHRINK_ABOVE * timing.execution + self._delay
        if timing.queue > high:
            self._needed = max(math.floor(self._needed * max(high / timing.queue, 0.5)), 1)
        elif timing.queue < low and was_reached:
            step = self.value if timing.queue < low / 3 else math.ceil(self.value / 8)
            self._needed = min(self.value + step, self._ceiling)

        workers = 1 + self.workers.waiting
        two_batches = 2 * self.model.capacity / workers
        share = min(self.others.allowance, _MOST_BESIDE_OTHERS) / workers
        affordable = self._affordable(timing, ours, now) / workers
        alone = max(self._needed, two_batches)
        self._matching = min(share, affordable) > alone + 0.5
        least = min(self._needed, two_batches)
        self.value = max(round(max(least, min(max(alone, share), affordable))), 1)

    def _affordable(self, timing: Timing, ours: float, now: float) -> float:
        """The load of ours at which the shortest recent timeout can still be met."""
        latency, total = timing.queue + timing.execution, max(ours + self.others.load, 1)
        if self.latest < latency / 4:  # the queue has gone since
            return math.inf
        self._possible = timing.execution + timing.queue * self.others.base / total
        shortest = self._shortest
        if now - self._shortest_at > _TIMEOUT_REMEMBERED:
            self._shortest = math.inf
        # All gateways scale their own load. If each took all the room, they would overshoot.
        return max(ours, 1) * _SHARE_OF_TIMEOUT * shortest / max(latency, 1e-6)
