"""The reference decoder: parsed JSON values to tensor bytes. It refuses what does not fit."""

import base64
import math
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np

from gateway.errors import InvalidRequest, quoted
from gateway.tensors import json_text
from gateway.tensors.json_body import ArrayText, too_deep
from gateway.tensors.offload import MANY, require_thread
from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    FLOATS,
    MAX_RANK,
    Array,
    Buffer,
    Shape,
    pack_elements,
    raw,
)

NOT_FINITE = ("NaN", "Infinity", "-Infinity")
INTEGER_RANGES = {
    name: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for name, dtype in DTYPES.items()
    if "INT" in name
}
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
    if type(value) is list and len(value) <= MANY and list not in set(map(type, value)):
        return (len(value),), value
    shape: Shape = ()
    level = [value]
    while level and list in set(map(type, level)):
        lengths = [len(item) if type(item) is list else None for item in level]
        if lengths.count(lengths[0]) < len(lengths):
            index = next(i for i, length in enumerate(lengths) if length != lengths[0])
            found, first = (_describe_length(lengths[i]) for i in (index, 0))
            problem = f"the list is ragged: here is {found}, but the first entry is {first}"
            raise BadValue(index, f"{problem}; pad them to one length").located(label, shape)
        shape += (len(level[0]),)
        if math.prod(shape) > MANY:
            require_thread()
        if len(shape) > MAX_RANK:
            raise too_deep(label)
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    return shape, level


def _describe_length(length: int | None) -> str:
    return "a single value" if length is None else f"a list of {length}"


def convert(flat: list[Any], datatype: str) -> Buffer:
    if datatype in FLOATS:
        return raw(_floats(flat, datatype))
    if datatype == BYTES:
        return pack_elements([element_bytes(value, index) for index, value in enumerate(flat)])
    if datatype == "BOOL":
        for index, value in enumerate(flat):
            if type(value) is not bool:
                raise BadValue(index, f"{show(value)} is not a BOOL; write true or false")
        return bytes(flat)
    return raw(_integers(flat, datatype))


def _integers(flat: list[Any], datatype: str) -> Array:
    low, high = INTEGER_RANGES[datatype]
    if set(map(type, flat)) != {int} or min(flat) < low or max(flat) > high:
        for index, value in enumerate(flat):
            if type(value) is not int and not (type(value) is Decimal and _is_whole(value)):
                raise BadValue(index, f"{show(value)} is not a whole number, as {datatype} needs")
            if not low <= value <= high:
                raise BadValue(index, f"{show(value)} does not fit {datatype} ({low} to {high})")
        flat = list(map(int, flat))
    return np.array(flat, DTYPES[datatype])


def _is_whole(value: Decimal) -> bool:
    return value.is_finite() and value == value.to_integral_value()


def _floats(flat: list[Any], datatype: str) -> Array:
    if set(map(type, flat)) != {Decimal}:
        for index, value in enumerate(flat):
            if type(value) not in (int, Decimal) and value not in NOT_FINITE:
                _floats(flat[:index], datatype)  # raises if an earlier value is bad too
                raise BadValue(index, f"{show(value)} is not a number, as {datatype} needs")
        flat = [Decimal(value) for value in flat]  # `map` would hold the GIL throughout
    wide = np.fromiter(map(float, flat), np.float64, len(flat))
    narrow, doubtful = round_floats(wide, datatype)
    if not len(doubtful):
        return narrow
    for index in doubtful.tolist():
        if flat[index].is_finite():
            if math.isinf(narrow[index]):
                raise BadValue(index, too_big(show(flat[index]), datatype))
            # Rounding to 64 bits may have put the value exactly halfway between two values of the
            # datatype. Move it one step towards the exact decimal, so that it rounds the right way.
            if side := flat[index].compare(Decimal(wide[index])):
                wide[index] = math.nextafter(wide[index], float(side) * math.inf)
    return round_floats(wide, datatype)[0]


def too_big(shown: str, datatype: str) -> str:
    return f"{shown} does not fit {datatype} (at most {_LARGEST[datatype]} either side of 0)"


def round_floats(wide: Array, datatype: str) -> tuple[Array, Array]:
    """The nearest values of the datatype, and the indices of infinities and exact ties."""
    with np.errstate(all="ignore"):
        narrow = _nearest(wide, datatype)
        back = narrow.astype(np.float64, copy=False)
        doubtful = np.isinf(back)
        if np.count_nonzero(inexact := back != wide):
            mirrored = wide + (wide - back)
            doubtful |= inexact & (_nearest(mirrored, datatype).astype(np.float64) == mirrored)
    return narrow, doubtful.nonzero()[0]


def _nearest(wide: Array, datatype: str) -> Array:
    if datatype != "BF16":
        return wide.astype(DTYPES[datatype], copy=False)
    # ml_dtypes rounds to FP32 and then to BF16, which can give the wrong neighbour. Rounding to odd
    # in the first step makes the second one correct.
    single = wide.astype(np.float32)
    nudge = (single != wide) & (single.view(np.uint32) & 1 == 0)
    towards = np.where(wide > single, np.inf, -np.inf).astype(np.float32)
    return np.where(nudge, np.nextafter(single, towards), single).astype(DTYPES["BF16"])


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
    text = str(value).replace("E+", "e").replace("E", "e")
    return text if len(text) <= 40 else text[:40] + "..."
