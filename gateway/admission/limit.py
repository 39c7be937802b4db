"""The adaptive limit on how much of a model's work is inside one Triton at a time.

The limit should keep the model's batches full, and no more. A request that waits inside Triton
can be neither reordered nor dropped.

The signal is Triton's own queue time, divided by the time of one execution. A ratio of about 1
means that the next batch is ready just as this one ends. Latency would be a misleading signal,
because with dynamic batching it rises together with throughput. Queue time also includes other
clients' load, so separate workers and gateways share a model without talking to each other.
"""

import math

from gateway.tensors.model import Model, Timing

DEFAULT_LIMIT = 256
_GROW_BELOW, _SHRINK_ABOVE = 1.25, 2.5  # queue time, as a multiple of the execution time
# Extra seconds of queue time. A fast model needs more than one batch queued in Triton, to stay busy
# during the round trip to the gateway.
_ROUND_TRIP = 0.005


class ConcurrencyLimit:
    def __init__(self, model: Model) -> None:
        self.model = model
        # For two kinds of model, queue time does not show how busy they are. A decoupled model does
        # its own batching. In a stateful model, a new sequence queues until another one ends.
        self._fixed = model.decoupled or model.sequence_slots > 0
        if model.sequence_slots:
            self.value = 2 * model.sequence_slots
        else:
            self.value = DEFAULT_LIMIT if model.decoupled else 2 * model.capacity
        self._ceiling = max(DEFAULT_LIMIT, 4 * self.value)
        self._delay = model.batch_delay + _ROUND_TRIP

    def adapt(self, timing: Timing, was_reached: bool) -> None:
        if self._fixed:
            return
        low = _GROW_BELOW * timing.execution + self._delay
        high = _SHRINK_ABOVE * timing.execution + self._delay
        if timing.queue > high:
            self.value = max(math.floor(self.value * max(high / timing.queue, 0.5)), 1)
        elif timing.queue < low and was_reached:
            step = self.value if timing.queue < low / 3 else math.ceil(self.value / 8)
            self.value = min(self.value + step, self._ceiling)
