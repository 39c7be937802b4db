"""Parses a JSON body without losing a digit, and without building its long arrays.

A number that is not written as an integer comes back as its text, a FloatText, because only the
model's datatype can say how to read it. Long arrays of numbers come back as ArrayText, for the same
reason. Everything else becomes Python objects, so its amount is limited.
"""

import codecs
import json
import re
import secrets
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from gateway.errors import InvalidRequest, TooLarge, quoted
from gateway.tensors.json_faults import NotJson, cause_of
from gateway.tensors.offload import MANY, require_thread
from gateway.tensors.tensor import MAX_RANK

FloatText = bytes  # such as b"0.5", b"1e3" or b"NaN"; nothing else in a parsed body is bytes
LONG_ARRAY_BYTES = 1024

_TOO_LONG = "the body holds a number too long for any datatype"
_ARRAY_VALUE = re.compile(rb"\s*+:\s*+\[")
# It allows for a mistake there, which the parser can then name.
_END_OF_VALUE = re.compile(rb'\s*+,?+\s*+(?:}|\Z|"(?:[^"\\]|\\.){0,4096}+"\s*+:)')
# The repeats in these patterns are bounded, so that no single match holds the GIL for long.
_NOT_FINITE_RUN = re.compile(rb'(?:"(?:NaN|-?Infinity)"(?!\s*+:)[^"}]{0,256}+){1,4096}+')
_STRING_RUN = re.compile(rb'(?:[^"\\]{1,256}+|\\.){0,4096}+', re.DOTALL)
_STRINGS_IN_A_RUN = 16
_SHORT_STRINGS = re.compile(
    rb'"[^"\\]{0,256}+"(?:, ?"[^"\\]{0,256}+"){%d}+' % (_STRINGS_IN_A_RUN - 1)
)
# Before parsing, each long array is replaced by a placeholder: {"<marker>": index}. The marker is
# random, so that no caller can forge a placeholder.
_MARKER = secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class ArrayText:
    body: bytes
    start: int
    end: int
    max_values: int

    def load(self) -> Any:
        try:
            return loads(self.body[self.start : self.end])
        except NotJson as error:
            raise NotJson(error.cause, self.body, self.start + error.offset) from None


def parse(body: bytes, max_values: int) -> Any:
    is_short = len(body) < min(LONG_ARRAY_BYTES, max_values)
    arrays = [] if is_short else _find_long_arrays(body, max_values)
    try:
        return _loads_around(body, arrays) if arrays else loads(body)
    except NotJson as error:
        offset = error.offset
        for index, array in enumerate(arrays):
            if array.start < offset:
                offset += array.end - array.start - len(_placeholder(index))
        raise NotJson(error.cause, body, offset) from None


def _placeholder(index: int) -> bytes:
    return f'{{"{_MARKER}":{index}}}'.encode()


def _loads_around(body: bytes, arrays: list[ArrayText]) -> Any:
    rest, position = [], 0
    for index, array in enumerate(arrays):
        rest += [body[position : array.start], _placeholder(index)]
        position = array.end

    def restore(pairs: list[tuple[str, Any]]) -> Any:
        return arrays[pairs[0][1]] if pairs and pairs[0][0] == _MARKER else _unique(pairs)

    return loads(b"".join([*rest, body[position:]]), _decoder(restore))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next(key for key, _ in pairs if found.pop(key, pairs) is pairs)
        raise InvalidRequest(f"the key {quoted(repeated)} appears twice in one object; keep one")
    return found


def _decoder(object_hook: Any) -> json.JSONDecoder:
    return json.JSONDecoder(
        parse_float=str.encode, parse_constant=str.encode, object_pairs_hook=object_hook
    )


_PLAIN = _decoder(_unique)


def loads(text: bytes, decoder: json.JSONDecoder = _PLAIN) -> Any:
    try:
        # Windows writes a byte order mark, and C programs send their string's NUL too.
        return decoder.decode(text.removeprefix(codecs.BOM_UTF8).decode().rstrip("\0"))
    except UnicodeDecodeError:
        raise InvalidRequest(
            "the body is not UTF-8 text; save JSON as UTF-8, or to send a file name the model "
            "in the query and set Content-Type: application/octet-stream"
        ) from None
    except json.JSONDecodeError as error:
        skipped = len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)
        offset = skipped + len(error.doc[: error.pos].encode())
        raise NotJson(cause_of(error), text, offset) from None
    except RecursionError:
        raise too_deep("the body") from None
    except ValueError:
        raise InvalidRequest(_TOO_LONG) from None


def exact(value: Any) -> Any:
    """A FloatText as a Decimal, and any other value as it is."""
    try:
        return Decimal(value.decode()) if type(value) is FloatText else value
    except ArithmeticError:
        raise InvalidRequest(_TOO_LONG) from None


def too_deep(what: str) -> InvalidRequest:
    return InvalidRequest(f"{what} is nested too deeply; a tensor has at most {MAX_RANK} axes")


def _find_long_arrays(body: bytes, max_values: int) -> list[ArrayText]:
    """Searches from one quote to the next, which skips an array of numbers almost for free."""
    arrays, values, position = [], 0, 0
    while position < len(body):
        quote = _find(body, b'"', position)
        if (opening := _ARRAY_VALUE.match(body, position)) and (
            end := _long_array_end(body, opening.end(), quote)
        ):
            arrays.append(ArrayText(body, opening.end() - 1, end, max_values))
            position, quote = end, _find(body, b'"', end)
        values += count_values(body, position, quote, max_values) or 1
        if values > MANY:
            require_thread()
        if values > max_values:
            if opening and (end := _unclosed_end(body, opening.end(), quote)):
                raise NotJson("a closing ] is missing", body, end)
            raise TooLarge(
                f"the body holds more than {max_values} JSON values outside arrays of numbers "
                "(limits.max_json_values), or is nested very deeply; send fewer in one request"
            )
        if run := _SHORT_STRINGS.match(body, quote):
            position, values = run.end(), values + _STRINGS_IN_A_RUN - 1
        else:
            position = _string_end(body, quote + 1)
    return arrays


def count_values(body: bytes, start: int, end: int, enough: int) -> int:
    """Estimates the JSON values in text that has no strings. Stops soon after `enough`."""
    count = 0
    while start < end and count <= enough:
        stop = min(start + 2**20, end)
        count += body.count(b",", start, stop) + body.count(b"[", start, stop)
        start = stop
    return count


def _long_array_end(body: bytes, start: int, quote: int) -> int | None:
    brace = body.find(b"}", start, quote)
    while brace < 0 and (run := _NOT_FINITE_RUN.match(body, quote)):
        require_thread()
        quote = _find(body, b'"', run.end())
        brace = body.find(b"}", run.end(), quote)
    end = body.rfind(b"]", start, quote if brace < 0 else brace) + 1
    # The next key or a closing brace must follow. Otherwise the array goes on with a string or an
    # object, and is not an array of numbers.
    return end if end - start >= LONG_ARRAY_BYTES and _END_OF_VALUE.match(body, end) else None


def _unclosed_end(body: bytes, start: int, quote: int) -> int | None:
    """Where an array of numbers stops, if it does so with no bracket."""
    end = min(_find(body, b"}", start), quote)
    last = body[max(end - LONG_ARRAY_BYTES, start) : end].rstrip(b", \t\r\n")[-1:]
    is_plain = last.isalnum() and body.find(b"{", start, end) < 0
    return end if is_plain and _END_OF_VALUE.match(body, end) else None


def _string_end(body: bytes, position: int) -> int:
    quote = _find(body, b'"', position)
    if body[quote - 1 : quote] != b"\\":
        return quote + 1
    while (run := _STRING_RUN.match(body, position)) and run.end() > position:
        position = run.end()
    return position + 1


def _find(body: bytes, mark: bytes, start: int) -> int:
    found = body.find(mark, start)
    return len(body) if found < 0 else found
