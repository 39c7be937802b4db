"""Lengths to try for the free axes of a model that refuses a length of 1, as a convolution does."""

import json
import math

from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import FLOATS, Shape

# The side of a picture, and the length of a signal. Attention's cost grows with the square of that.
_LENGTHS = (64, 64), (224, 128), (224, 512)
_MAX_VALUES = 2**20
_COLOURS = 3


def guessed_shapes(model: Model) -> list[str]:
    """Each in the form of a sample's shapes."""
    specs, guesses = model.usual_inputs, []
    least = {spec.name: tuple(map(abs, spec.dims)) for spec in specs}
    for lengths in _LENGTHS:
        dims = least | {s.name: _dims(s, *lengths) for s in specs if _is_signal(model, s)}
        if dims != least and sum(map(math.prod, dims.values())) <= _MAX_VALUES:
            guesses.append(json.dumps(dims, sort_keys=True, separators=(",", ":")))
    return list(dict.fromkeys(guesses))


def _is_signal(model: Model, spec: TensorSpec) -> bool:
    """A Python model's flat list may as well be features, whose number no guess will hit."""
    has_axes = len(spec.shape) >= (3 if model.backend in ("python", "") else 2)
    return has_axes and (
        spec.datatype in FLOATS or (spec.datatype == "UINT8" and len(spec.shape) > 2)
    )


def _dims(spec: TensorSpec, side: int, length: int) -> Shape:
    # With no batch axis in the config, the first of four or of two is most likely one.
    has_batch = spec.batched or len(spec.shape) != 3 or spec.shape[-1] not in (1, _COLOURS)
    head, rest = [abs(n) for n in spec.shape[:has_batch]], list(spec.shape[has_batch:])
    if rest == [-1, -1, -1]:
        rest[0] = _COLOURS
    free = side if rest.count(-1) > 1 else length
    return (*head, *(free if n == -1 else n for n in rest))[spec.batched :]
