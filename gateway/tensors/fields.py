"""Checks on the parts of a request that are not tensors."""

import math
from collections.abc import Collection
from typing import Any

from gateway.errors import Forbidden, InvalidRequest, TooLarge, nearest, quoted
from gateway.tensors.json_body import ArrayText, FloatText
from gateway.tensors.tensor import Parameters
from gateway.tensors.values import is_not_finite, show

MAX_NAME = 1024
MAX_PARAMETERS = 256
SHARED_MEMORY = "shared_memory_region"  # its offset and size mean nothing without it
_MAX_SEQUENCE_ID = 128  # Triton's limit, which it reports as if the model had failed
_RANGES = dict.fromkeys(["sequence_id", "priority", "timeout"], (0, 2**64 - 1))


def read_object(value: Any, what: str, known: Collection[str] = ()) -> dict[str, Any]:
    if type(value) is not dict:
        raise InvalidRequest(f"{what} must be a JSON object, not {show(value)}")
    for key in value:
        if known and key not in known:
            raise InvalidRequest(
                f"{what} has an unknown field {quoted(key)}; {nearest(key, known)}"
            )
    return value


def read_list(value: Any, what: str) -> list[Any]:
    if value is not None and type(value) is not list:
        found = "a long array of numbers" if type(value) is ArrayText else show(value)
        raise InvalidRequest(f"{what} must be a list, not {found}")
    return value or []


def read_text(value: Any, what: str, limit: float = MAX_NAME) -> str:
    if type(value) is not str:
        raise InvalidRequest(f"{what} must be a string, not {show(value)}")
    if len(value) > limit:
        raise InvalidRequest(f"{what} is longer than {limit} characters; shorten it")
    try:
        # Triton passes text on as C strings, which would end at a NUL.
        if b"\0" not in value.encode():
            return value
    except UnicodeEncodeError:
        pass
    raise InvalidRequest(f"{what} holds a NUL or half a surrogate pair; remove it")


def read_id(value: Any) -> str | None:
    return None if value is None else read_text(value, '"id"')


def read_version(value: Any) -> str:
    """Empty for the latest version."""
    if value is None:
        return ""
    text = str(value) if type(value) is int else read_text(value, '"version"').strip()
    return text.lstrip("0") or text[:1]


def read_timeout(value: Any, what: str) -> float:
    """Takes milliseconds, as a number or as text. Returns seconds."""
    try:
        number = float(value) if type(value) in (int, str, FloatText) else math.nan
    except (OverflowError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise InvalidRequest(f"{what} must be a number of milliseconds above 0, not {show(value)}")
    return number / 1000


def read_parameters(value: Any) -> Parameters:
    if value is None:
        return {}
    if len(read_object(value, '"parameters"')) > MAX_PARAMETERS:
        raise TooLarge(f'"parameters" has more than {MAX_PARAMETERS} entries; send fewer')
    return {read_text(key, "a parameter's name"): _parameter(key, x) for key, x in value.items()}


def _parameter(key: str, value: Any) -> bool | int | float | str:
    what = f"parameter {quoted(key)}"
    if key == SHARED_MEMORY:
        raise shared_memory_is_forbidden()
    if key.startswith("triton_"):
        raise InvalidRequest(f"{what}: names that begin with triton_ are reserved; rename it")
    if type(value) is str:
        text = read_text(value, what, math.inf)
        if key == "sequence_id" and len(text.encode()) > _MAX_SEQUENCE_ID:
            raise InvalidRequest(f"{what} is longer than {_MAX_SEQUENCE_ID} bytes; shorten it")
        return text
    if type(value) in (float, FloatText):
        if type(value) is FloatText and math.isinf(float(value)) and not is_not_finite(value):
            raise InvalidRequest(f"{what}: {show(value)} does not fit a 64-bit float")
        return float(value)
    if not isinstance(value, int):
        raise InvalidRequest(f"{what} must be a string, number or boolean, not {show(value)}")
    low, high = _RANGES.get(key, (-(2**63), 2**63 - 1))
    if not low <= value <= high:
        raise InvalidRequest(f"{what}: {show(value)} is outside {low} to {high}")
    # Triton's gRPC port takes no longer timeout than this, which is 290,000 years.
    return min(value, 2**63 - 1) if key == "timeout" else value


def shared_memory_is_forbidden() -> Forbidden:
    return Forbidden(
        f'parameter "{SHARED_MEMORY}" is not allowed: the gateway manages shared memory; '
        "send the data"
    )


def pop_flag(parameters: Parameters, key: str, default: bool = False) -> bool:
    value = parameters.pop(key, default)
    if type(value) is not bool:
        raise InvalidRequest(f'parameter "{key}" must be true or false, not {show(value)}')
    return value
