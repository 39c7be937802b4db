"""The reference decoder: parsed JSON values to tensor bytes. It refuses what does not fit.

An integer is exact. A float is the nearest double, cast to the datatype as numpy casts it.
"""

import base64
import math
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import orjson

from gateway.errors import InvalidRequest, quoted
from gateway.tensors import json_text
from gateway.tensors.json_body import ArrayText, FloatText, exact, too_deep
from gateway.tensors.offload import MANY, require_thread
from gateway.tensors.tensor import BYTES, DTYPES, FLOATS, MAX_RANK, Buffer, Shape, pack_elements

INTEGER_RANGES = {
    name: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for name, dtype in DTYPES.items()
    if "INT" in name
}
# The smallest double that the cast makes infinite. The cast to BF16 goes through FP32.
OVERFLOW = {
    "FP16": 65520.0,
    "BF16": 2.0**128 - 2.0**119 - 2.0**103,
    "FP32": 2.0**128 - 2.0**103,
    "FP64": math.inf,
}
_MAX_ORJSON_BYTES = 2**20  # it reserves twelve times the length of its text
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_LARGEST = {"FP16": "65504", "BF16": "3.39e38", "FP32": "3.4e38", "FP64": "1.8e308"}


class BadValue(Exception):
    def __init__(self, index: int, problem: str) -> None:
        self.index = index
        self.problem = problem

    def located(self, label: str, shape: Shape, offset: int = 0) -> InvalidRequest:
        place = np.unravel_index(self.index + offset, shape)
        return InvalidRequest(f"{label}{''.join(f'[{i}]' for i in place)}: {self.problem}")


def decode_nested(value: Any, datatype: str, label: str) -> tuple[Shape, list[Buffer]]:
    shape, flat = flatten(value, label)
    try:
        return shape, [convert(flat, datatype)]
    except BadValue as bad:
        raise bad.located(label, shape) from None


def flatten(value: Any, label: str) -> tuple[Shape, list[Any]]:
    shape: Shape = ()
    level = [value]
    while list in map(type, level):
        if len(shape) == MAX_RANK:
            raise too_deep(label)
        if len(level) > 1:
            _check_lengths(level, label, shape)
        shape += (len(level[0]),)
        if math.prod(shape) > MANY:
            require_thread()
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    return shape, level


def _check_lengths(level: list[Any], label: str, shape: Shape) -> None:
    lengths = [len(item) if type(item) is list else None for item in level]
    if lengths.count(lengths[0]) < len(lengths):
        index = next(i for i, length in enumerate(lengths) if length != lengths[0])
        found, first = (_describe_length(lengths[i]) for i in (index, 0))
        problem = f"the list is ragged: here is {found}, but the first entry is {first}"
        raise BadValue(index, f"{problem}; pad them to one length").located(label, shape)


def _describe_length(length: int | None) -> str:
    return "a single value" if length is None else f"a list of {length}"


def convert(flat: list[Any], datatype: str) -> Buffer:
    if datatype == BYTES:
        return pack_elements([element_bytes(value, index) for index, value in enumerate(flat)])
    if datatype == "BOOL":
        for index, value in enumerate(flat):
            if type(value) is not bool:
                raise BadValue(index, f"{show(value)} is not a BOOL; write true or false")
        return bytes(flat)
    numbers = _doubles(flat, datatype) if datatype in FLOATS else _integers(flat, datatype)
    return np.array(numbers, DTYPES[datatype]).tobytes()


def _integers(flat: list[Any], datatype: str) -> list[int]:
    low, high = INTEGER_RANGES[datatype]
    if set(map(type, flat)) == {int} and low <= min(flat) and max(flat) <= high:
        return flat
    numbers = []
    for index, value in enumerate(flat):
        if type(number := exact(value)) is not int and not _is_whole(number):
            raise BadValue(index, f"{show(value)} is not a whole number, as {datatype} needs")
        if not low <= number <= high:
            raise BadValue(index, f"{show(value)} does not fit {datatype} ({low} to {high})")
        numbers.append(int(number))
    return numbers


def _is_whole(value: Any) -> bool:
    return type(value) is Decimal and value.is_finite() and value == value.to_integral_value()


def _doubles(flat: list[Any], datatype: str) -> list[float]:
    try:
        # Four times as fast as `float`. It raises unless all are FloatText, and finite.
        if len(text := b",".join(flat)) <= _MAX_ORJSON_BYTES:
            doubles: list[float] = orjson.loads(b"[%b]" % text)
            if math.hypot(*doubles) < OVERFLOW[datatype]:
                return doubles
    except (TypeError, ValueError):
        pass
    return [_double(value, index, datatype) for index, value in enumerate(flat)]


def _double(value: Any, index: int, datatype: str) -> float:
    if type(value) not in (int, FloatText) and value not in _NOT_FINITE:
        raise BadValue(index, f"{show(value)} is not a number, as {datatype} needs")
    try:
        double = float(value)
        if abs(double) < OVERFLOW[datatype] or is_not_finite(value):
            return double
    except OverflowError:
        pass
    raise BadValue(index, too_big(show(value), datatype))


def is_not_finite(value: Any) -> bool:
    """Whether it is NaN or Infinity by name, and not a number that is merely too large."""
    return (value.decode() if type(value) is FloatText else value) in _NOT_FINITE


def too_big(shown: str, datatype: str) -> str:
    return f"{shown} does not fit {datatype} (at most {_LARGEST[datatype]} either side of 0)"


def element_bytes(value: Any, index: int = 0) -> bytes:
    try:
        if type(value) is str:
            return value.encode()
        if is_base64(value):
            if type(value["b64"]) is not str:
                raise BadValue(index, f'"b64" must be a string, not {show(value["b64"])}')
            return base64.b64decode("".join(value["b64"].split()), validate=True)
        if type(value) is dict:
            return json_text.dumps(value)
    except RecursionError:
        raise BadValue(index, "this object is nested too deeply; send it as a string") from None
    except UnicodeEncodeError:
        raise BadValue(index, 'this text holds half a surrogate pair; use {"b64": ...}') from None
    except ValueError as error:
        raise BadValue(index, f'"b64" is not standard, padded base64 ({error})') from None
    advice = 'write a string, a JSON object or {"b64": "..."}'
    raise BadValue(index, f"{show(value)} is not BYTES; {advice}")


def is_base64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and "b64" in value


def show(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value, 40)
    if isinstance(value, list | ArrayText | dict):
        return "an object" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    text = value[:42].decode() if type(value) is FloatText else str(value)
    text = text.replace("E", "e").replace("e+", "e")
    return text if len(text) <= 40 else text[:40] + "..."
