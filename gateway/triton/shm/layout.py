"""Which of a request's tensors go through shared memory, and where in its slot."""

import math
from dataclasses import dataclass, field

from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES, DTYPES, Reply, Request
from gateway.triton.shm.slots import aligned

_HEADROOM = 1.25
_DECAY = 0.99
# An output that outgrows its place makes the request run twice. Guesses may cause that this many
# times in a row, and after that for only this share of the requests.
_MISSES_IN_A_ROW = 2
_MISSES_PER_REQUEST = 0.02


@dataclass(slots=True)
class Layout:
    """Each tensor's offset and size. No two overlap."""

    inputs: dict[str, tuple[int, int]] = field(default_factory=dict)
    outputs: dict[str, tuple[int, int]] = field(default_factory=dict)
    size: int = 0

    def place(self, size: int) -> tuple[int, int]:
        offset, self.size = self.size, self.size + aligned(size)
        return offset, size


class Planner:
    """Plans the layouts of one model's requests.

    An output's size comes from the config, until a reply contradicts that. Otherwise it is
    predicted from earlier requests of a similar size.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._item_bytes = {name: _item_bytes(spec) for name, spec in model.outputs.items()}
        self._largest_item = max(self._item_bytes.values(), default=0)
        # (output name, bit length of the request's size) -> (request bytes, output bytes)
        self._seen: dict[tuple[str, int], tuple[int, float]] = {}
        self._misses_left = float(_MISSES_IN_A_ROW)

    def plan(self, request: Request, threshold: int, may_run_twice: bool) -> Layout | None:
        """Places each tensor of at least `threshold` bytes. None if there is none."""
        if max(request.size, self._largest_item * request.rows) < threshold and not self._seen:
            return None
        layout, outputs = Layout(), self.model.outputs
        for tensor in request.inputs:
            if tensor.size >= threshold:
                layout.inputs[tensor.name] = layout.place(tensor.size)
        # If a place is too small, Triton fails the request after the model has run. Even a size in
        # the config may be wrong, so outputs get a place only if the request may be sent again.
        self._misses_left = min(self._misses_left + _MISSES_PER_REQUEST, _MISSES_IN_A_ROW)
        for name in (request.outputs or outputs) if may_run_twice else ():
            # Triton cannot apply `classification` to an output in shared memory.
            if not request.outputs.get(name):
                size = self._item_bytes[name] * (request.rows if outputs[name].batched else 1)
                if not size and self._misses_left >= 1:
                    size = self._guess(name, request.size)
                if size >= threshold:
                    layout.outputs[name] = layout.place(size)
        return layout if layout.size else None

    def outgrown(self, layout: Layout) -> None:
        """One of the layout's outputs did not fit its place."""
        self._misses_left = max(self._misses_left - 1, 0)
        self._item_bytes |= dict.fromkeys(layout.outputs.keys() & self._item_bytes.keys(), 0)

    def learn(self, request_size: int, reply: Reply, min_bytes: int) -> None:
        for tensor in reply.outputs:
            key = tensor.name, request_size.bit_length()
            if tensor.size >= min_bytes or key in self._seen:
                _, expected = seen = self._seen.get(key, (request_size, 0.0))
                if tensor.size >= expected * _DECAY:
                    self._seen[key] = request_size, tensor.size
                else:
                    self._seen[key] = seen[0], expected * _DECAY

    def _guess(self, name: str, request_size: int) -> int:
        seen_request, seen_output = self._seen.get((name, request_size.bit_length()), (0, 0.0))
        return int(seen_output * max(request_size / max(seen_request, 1), 1) * _HEADROOM)


def _item_bytes(spec: TensorSpec) -> int:
    """The bytes of one batch item, or 0 if that varies."""
    if spec.datatype == BYTES or -1 in spec.dims:
        return 0
    return math.prod(spec.dims) * DTYPES[spec.datatype].itemsize
