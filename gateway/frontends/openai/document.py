"""Parses a request's JSON. A large body's long texts are lifted out first, and stay UTF-8.

Parsed whole, a body can take nine times its size, before anyone knows its model's limit.
"""

import io
import json
import re
import secrets
from typing import Any

from gateway.errors import TooLarge
from gateway.tensors import json_body
from gateway.tensors.json_faults import NotJson
from gateway.tensors.offload import require_thread, stop_if_abandoned
from gateway.text.long_text import LongText

LARGE_BODY_BYTES = 2**21

_LONG_TEXT_BYTES = 1024
_PIECE_BYTES = 2**18
_TEXT_FIELDS = {"input", "query", "documents", "prompt", "content", "text"}
# The repeats in these patterns are bounded, so that no single match holds the GIL for long.
_SHORT_STRINGS = re.compile(
    rb'(?:[^"]{0,256}+"[^"\\]{0,1024}+(?:\\.[^"\\]{0,64}+){0,16}+"){0,1024}+', re.DOTALL
)
# It ends between two characters: not inside UTF-8, an escape or a surrogate pair.
_PIECE_OF_STRING = re.compile(
    rb'(?:[^"\\]{1,256}+[\x80-\xbf]{0,3}+|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\.){1,1024}+',
    re.DOTALL,
)
_COLON = re.compile(rb"\s*+:")
_MARKER = secrets.token_hex(8)  # random, so that no caller can forge a placeholder


def parse(body: bytes, max_values: int) -> Any:
    """As json_body.parse, but a field that holds text for the model may hold a LongText."""
    if len(body) < LARGE_BODY_BYTES:
        return json_body.parse(body, max_values)
    require_thread()
    quotes = body.count(b'"')
    if quotes // 2 > max_values and (quotes - body.count(b'\\"')) // 2 > max_values:
        raise TooLarge(
            f"the body holds more than {max_values} JSON values (limits.max_json_values); "
            "send fewer in one request"
        )
    rest, texts, lifted = _lift_texts(body, max_values)
    try:
        document = [json_body.parse(rest, max_values)]
    except NotJson as error:
        offset = error.offset
        for start, shrunk_by in lifted:
            offset += shrunk_by * (start < offset)
        raise NotJson(error.cause, body, offset) from None
    _put_back(document, texts)
    return document[0]


def _lift_texts(body: bytes, most: int) -> tuple[bytes, dict[str, LongText], list[tuple[int, int]]]:
    """The body with placeholders, their texts, and for each where it began and the bytes saved.

    What is invalid is left to the parser.
    """
    lifted = []
    rest: list[bytes | memoryview] = []
    view, texts, copied, position = memoryview(body), dict[str, LongText](), 0, 0
    for _ in range(most):
        stop_if_abandoned()
        if (run := _SHORT_STRINGS.match(body, position)) and run.end() > position:
            position = run.end()
            continue
        if not (start := body.find(b'"', position) + 1):
            break
        try:
            text, end = _read_string(body, start)
        except ValueError:
            break
        position = end + 1
        if end - start >= _LONG_TEXT_BYTES and not _COLON.match(body, position):
            texts[placeholder := f"{_MARKER}{len(texts)}"] = text
            rest += [view[copied:start], placeholder.encode()]
            lifted.append((start, end - start - len(placeholder)))
            copied = end
    return b"".join([*rest, view[copied:]]) if texts else body, texts, lifted


def _read_string(body: bytes, position: int) -> tuple[LongText, int]:
    """The text, and where it ends."""
    data, characters = io.BytesIO(), 0
    while (end := _end_of_piece(body, position)) > position:
        stop_if_abandoned()
        piece = json.loads(f'"{body[position:end].decode()}"')
        data.write(piece.encode())
        characters, position = characters + len(piece), end
    return LongText(data.getvalue(), characters), position


def _end_of_piece(body: bytes, position: int) -> int:
    quote = body.find(b'"', position, position + _PIECE_BYTES)
    if quote == position or (quote > 0 and not body.endswith(b"\\", 0, quote)):
        return quote  # the usual case, and several times as quick as the pattern
    found = _PIECE_OF_STRING.match(body, position)
    return found.end() if found else position


def _put_back(document: list[Any], texts: dict[str, LongText]) -> None:
    pending: list[tuple[Any, str]] = [(document, "")]  # each with the name of its field
    while pending and texts:
        holder, name = pending.pop()
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            field = key if type(key) is str else name
            if type(value) in (dict, list):
                pending.append((value, field))
            elif type(value) is str and value in texts:
                text = texts.pop(value)
                holder[key] = text if field in _TEXT_FIELDS else str(text)
