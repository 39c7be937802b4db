"""Tensors to strict JSON, with every float in its shortest form."""

import base64
import functools
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import orjson

from gateway.errors import ModelError
from gateway.tensors.offload import require_thread, stop_if_abandoned
from gateway.tensors.tensor import BYTES, DTYPES, FLOATS, Array, Parameters, Shape, Tensor

JSON_BYTES_PER_VALUE = 12
_VALUES_AT_ONCE = 2**20  # limits how long one call of orjson holds the GIL
_N = ord("n")  # `in` finds a number far faster than a string of one byte


def tensor_json(tensor: Tensor, shape: Shape) -> orjson.Fragment:
    """The values as lists nested to `shape`, or a bare value if `shape` is ()."""
    if tensor.datatype == BYTES:
        try:
            elements = tensor.elements()
        except ValueError as error:  # only a backend in C++ can give such a tensor
            raise ModelError(f'the model\'s output "{tensor.name}" is not BYTES: {error}') from None
        array = np.empty(tensor.count, object)
        array[:] = list(map(_text_or_base64, elements))
    elif tensor.datatype in ("FP16", "BF16"):
        array = _shortest_decimals(tensor.datatype)[tensor.array().view(np.uint16)]
    elif tensor.datatype == "BOOL":
        array = tensor.array().view(np.uint8) != 0
    else:
        array = tensor.array()
    if len(shape) > 1:
        array = array.reshape(shape)
    floats = tensor.datatype in FLOATS
    small = tensor.count <= _VALUES_AT_ONCE
    text = _dump(array, floats) if small else b"".join(_pieces(array, floats))
    return orjson.Fragment(text if shape else text[1:-1])


def json_size(tensor: Tensor) -> int:
    """About how long the tensor's JSON will be."""
    return tensor.size if tensor.datatype == BYTES else JSON_BYTES_PER_VALUE * tensor.count


def parameters_json(parameters: Parameters) -> dict[str, Any]:
    return {key: scalar_json(value) for key, value in parameters.items()}


def scalar_json(value: Any) -> Any:
    return _not_finite(value) if type(value) is float and not math.isfinite(value) else value


def _pieces(array: Array, floats: bool) -> Iterator[bytes]:
    if array.size <= _VALUES_AT_ONCE:
        yield _dump(array, floats)
        return
    step = _VALUES_AT_ONCE // (array.size // len(array))
    for start in range(0, len(array), step or 1):
        stop_if_abandoned()
        yield b"," if start else b"["
        if step:
            yield _dump(array[start : start + step], floats)[1:-1]
        else:
            yield from _pieces(array[start], floats)
    yield b"]"


def _dump(array: Array, floats: bool) -> bytes:
    if array.dtype.hasobject or not array.size:
        return orjson.dumps(array.tolist())
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if not floats or _N not in text:
        return text
    # orjson writes null for whatever is not finite.
    require_thread()
    words = [f'"{_not_finite(value)}"'.encode() for value in array[~np.isfinite(array)].tolist()]
    return b"".join(chain.from_iterable(zip(text.split(b"null"), [*words, b""], strict=True)))


def _not_finite(value: float) -> str:
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _text_or_base64(element: bytes) -> str | dict[str, str]:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(element).decode()}


@functools.cache
def _shortest_decimals(datatype: str) -> Array:
    """For each 16-bit pattern, the decimal with the fewest digits that rounds to it."""
    require_thread()
    with np.errstate(invalid="ignore"):
        exact = np.arange(2**15, dtype=np.uint16).view(DTYPES[datatype]).astype(np.float64)
    shortest = exact.copy()
    left = np.flatnonzero(np.isfinite(exact))
    for digits in range(5):
        tried = np.array([float(f"{value:.{digits}e}") for value in exact[left].tolist()])
        with np.errstate(over="ignore"):
            found = tried.astype(DTYPES[datatype]).astype(np.float64) == exact[left]
        shortest[left[found]] = tried[found]
        left = left[~found]
    return np.concatenate([shortest, -shortest])
