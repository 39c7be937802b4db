"""Finds the tool calls in a model's answer, in the formats that models write. No I/O.

What is not a whole call of a tool that was offered stays text.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import orjson

MAX_CALLS = 128  # places in one answer at which a call is looked for


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


Found = tuple[list[Call], int]  # with the position after them


def _not_json(_: str) -> NoReturn:
    raise ValueError


# A number keeps the digits that the model wrote.
_JSON = json.JSONDecoder(
    parse_float=orjson.Fragment, parse_int=orjson.Fragment, parse_constant=_not_json, strict=False
)
_SPACE = re.compile(r"\s*")
_NAMED = re.compile(r"\s*([^\s\[{]{1,128})(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(?=\s*\{)")


def _value(text: str, at: int) -> tuple[Any, int]:
    space = _SPACE.match(text, at)
    return _JSON.raw_decode(text, space.end() if space else at)


def _call(given: Any) -> Call:
    if not given.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError  # the rest may be its arguments
    arguments = given.get("arguments") or given.get("parameters") or {}
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(given["name"], str) and isinstance(arguments, dict)):
        raise ValueError
    return Call(given["name"], orjson.dumps(arguments).decode())


def _objects(text: str, at: int) -> Found:
    """One object with a name and arguments, or a list of those."""
    value, end = _value(text, at)
    return [*map(_call, value if isinstance(value, list) else [value])], end


def _llama3(text: str, at: int) -> Found:
    """With no marker, an ordinary answer in JSON may have a name too."""
    value, end = _value(text, at)
    if not value.keys() & {"parameters", "arguments"}:
        raise ValueError
    return [_call(value)], end


def _mistral(text: str, at: int) -> Found:
    """Its newer models write the name before the arguments."""
    if not (named := _NAMED.match(text, at)):
        return _objects(text, at)
    arguments, end = _value(text, named.end())
    return [_call({"name": named[1], "arguments": arguments})], end


@dataclass(frozen=True, slots=True)
class Format:
    marker: str  # begins a call
    read: Callable[[str, int], Found]
    closing: re.Pattern[str] = re.compile("")
    # How an answer may begin with a call and no marker, which an engine drops if it is special.
    bare: Callable[[Collection[str]], list[str]] = lambda names: []


FORMATS = {
    "hermes": Format("<tool_call>", _objects, re.compile(r"\s*(</tool_call>|\Z|(?=<tool_call>))")),
    "llama3": Format("<|python_tag|>", _llama3, re.compile(r"(\s*;)?"), lambda names: ["{"]),
    "mistral": Format(
        "[TOOL_CALLS]",
        _mistral,
        bare=lambda names: ["[{", "[ {", "[\n", *(name + mark for name in names for mark in "{[")],
    ),
}


def forced_format(name: str | None) -> Format:
    """For an answer that the engine holds to a schema: one tool's arguments, or a list of calls."""

    def read(text: str, at: int) -> Found:
        arguments, end = _value(text, at)
        return [_call({"name": name, "arguments": arguments})], end

    return Format("\0", read if name else _objects, bare=lambda names: ["{", "["])


class CallReader:
    """Lets text through until a call may have begun, and keeps the rest for the end.

    The result is the same wherever the chunks were divided.
    """

    def __init__(self, form: Format, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._bare = tuple(form.bare(names))
        self._at_start, self._in_call = True, False
        self._spaces: list[str] = []  # before a call, they are not part of the text
        self._kept: list[str] = []
        self.size = 0  # of all that it holds, in characters

    def add(self, text: str) -> str:
        self.size += len(text)
        if self._in_call or not (self._kept or text.strip()):
            (self._kept if self._in_call else self._spaces).append(text)
            return ""
        text = "".join(self._kept) + text
        end = self._first_doubt(text)
        self._kept = [text[end:]] if end < len(text) else []
        certain = text[:end].rstrip()
        passed = "".join(self._spaces) + certain if certain else ""
        if certain:
            self._at_start, self._spaces = False, []
        self._spaces.append(text[len(certain) : end])
        self.size -= len(passed)
        return passed

    def _first_doubt(self, text: str) -> int:
        start, marker = text.lstrip(), self._form.marker
        if self._at_start and any(each.startswith(start[: len(each)]) for each in self._bare):
            self._in_call = start.startswith(self._bare)
            return len(text) - len(start)
        if (found := text.find(marker)) >= 0:
            self._in_call = True
            return found
        found = text.rfind(marker[0], max(len(text) - len(marker) + 1, 0))
        return found if found >= 0 and marker.startswith(text[found:]) else len(text)

    def end(self) -> tuple[str, list[Call]]:
        """The text that was still held back, and the calls."""
        text, marker = "".join(self._kept), self._form.marker
        rest, calls, copied, at = [*self._spaces], list[Call](), 0, 0
        for _ in range(MAX_CALLS if self._in_call else 0):
            marked = text.startswith(marker, at)
            if found := (marked or self._bare) and self._read(text, at + marked * len(marker)):
                rest.append(text[copied:at])
                calls += found[0]
                copied = found[1]
                at = _SPACE.match(text, copied).end()  # type: ignore[union-attr]
            elif (at := text.find(marker, at + 1)) < 0:
                break
        left = "".join([*rest, text[copied:]])
        return (left.strip() if self._at_start else left.rstrip()) if calls else left, calls

    def _read(self, text: str, at: int) -> Found | None:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            calls, end = self._form.read(text, at)
            closing = self._form.closing.match(text, end)
            if calls and closing and all(call.name in self._names for call in calls):
                return calls, closing.end()
        return None
