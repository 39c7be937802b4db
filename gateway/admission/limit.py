"""How much of a model's work belongs inside one Triton at a time.

Enough to keep its batches full, and no more: whatever waits in Triton can be neither reordered
nor dropped. The signal is Triton's own queue time, measured in executions. About one means that
the next batch is ready as this one ends. Latency would mislead, since with dynamic batching it
rises together with throughput. Queue time also shows other clients' load, which is how
separate workers and gateways come to share a model without talking to each other.
"""

import math

from gateway.tensors.model import Model, Timing

GENEROUS = 256
_GROW_BELOW, _SHRINK_ABOVE = 1.25, 2.5  # executions
_SLACK = 0.005  # a fast model needs more inside than one batch, to cover the trip there and back


class ConcurrencyLimit:
    def __init__(self, model: Model) -> None:
        self.model = model
        # Decoupled models batch inside themselves, and new sequences wait for a slot to end:
        # in neither case does the queue time say how busy the model is.
        self._fixed = model.decoupled or model.sequence_slots > 0
        if model.sequence_slots:
            self.value = 2 * model.sequence_slots
        else:
            self.value = GENEROUS if model.decoupled else 2 * model.capacity
        self._ceiling = max(GENEROUS, 4 * self.value)
        self._delay = model.batch_delay + _SLACK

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
