"""Writes part of a parsed body back as JSON text, with every digit that the caller sent."""

import json
from typing import Any

from gateway.errors import TooLarge
from gateway.tensors import json_body
from gateway.tensors.json_body import ArrayText, FloatText
from gateway.tensors.offload import require_thread, stop_if_abandoned

_plain_text = json.JSONEncoder(ensure_ascii=False).encode


def dumps(value: Any) -> bytes:
    """Raises RecursionError if the value is nested very deeply."""
    require_thread()
    return _text(value).encode(errors="backslashreplace")  # as JSON escapes half a surrogate pair


def _text(value: Any) -> str:
    if type(value) is dict:
        members = [f"{_plain_text(key)}:{_text(item)}" for key, item in value.items()]
        return f"{{{','.join(members)}}}"
    if type(value) is list:
        return f"[{','.join(map(_text, value))}]"
    if type(value) is FloatText:
        return value.decode()
    if type(value) is ArrayText:
        return _array_text(value)
    return _plain_text(value)


def _array_text(array: ArrayText) -> str:
    stop_if_abandoned()
    limit = array.max_values
    if json_body.count_values(array.body, array.start, array.end, limit) > limit:
        raise TooLarge(
            f"an array inside an object holds more than {limit} values (limits.max_json_values); "
            "send the object as a string of JSON"
        )
    array.load()  # nothing has checked its syntax yet
    return array.body[array.start : array.end].decode()
