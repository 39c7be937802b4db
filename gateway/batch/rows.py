"""A row as every kind of input gives it. Values stay text, so that no digit changes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import orjson

from gateway.errors import quoted
from gateway.tensors.tensor import Shape

MOST_ROW_BYTES = 2**27  # the gateway's default limit for a body


class BadRow(Exception):
    """Its message goes in the output, in place of the row's answer."""


class Misfit(BadRow):
    """The row is not laid out as expected. If all are like that, the file is at fault."""


@dataclass(slots=True)
class Row:
    number: int
    kept: dict[str, Any] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)  # the JSON of each input
    shapes: dict[str, Shape] = field(default_factory=dict)  # of that JSON
    file: bytes | None = None  # in place of values
    fault: BadRow | None = None

    @property
    def size(self) -> int:
        kept = sum(len(value) for value in self.kept.values() if type(value) is str)
        return kept + len(self.file or b"") + sum(map(len, self.values.values()))

    def set(self, name: str, value: Any) -> None:
        """For a value from `parse_json`."""
        self.values[name], shape = dump_json(value, f"input {quoted(name)}"), []
        while type(value) is list:
            shape.append(len(value))
            value = value[0] if value else None
        self.shapes[name] = tuple(shape)


class Source(Protocol):
    total: int
    fingerprint: str

    def rows(self, skip: int) -> Iterator[Row]: ...

    def check_unchanged(self) -> None: ...


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        twice = next(key for key, _ in pairs if found.pop(key, pairs) is pairs)
        raise BadRow(f"the key {quoted(twice)} appears twice in one object; keep one")
    return found


_DECODER = json.JSONDecoder(
    parse_int=orjson.Fragment,
    parse_float=orjson.Fragment,
    parse_constant=str,
    object_pairs_hook=_unique,
)


def parse_json(text: str, label: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        near = quoted(text[max(error.pos - 20, 0) : error.pos + 20].strip())
        raise Misfit(
            f"{label} is not valid JSON: {error.msg} near {near}; write one whole value on one line"
        ) from None
    except RecursionError:
        raise BadRow(f"{label} is nested too deeply; a tensor has at most 32 axes") from None


def dump_json(value: Any, label: str) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        raise BadRow(
            f"{label} holds half a surrogate pair, or is nested too deeply; "
            'write such data as {"b64": "..."}'
        ) from None
