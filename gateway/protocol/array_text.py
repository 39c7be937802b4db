"""The fast decoder for long JSON arrays of numbers.

simdjson parses the text a piece at a time, so that memory stays small and other threads get
their turn. It flattens whatever it is given, so the shape is checked apart, on the brackets
and commas alone. Any piece that it refuses or leaves in doubt goes to the reference decoder,
which has the last word and writes the message.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import simdjson

from gateway.errors import InvalidRequest
from gateway.protocol import json_body, values
from gateway.protocol.json_body import ArrayText
from gateway.protocol.tensor import DTYPES, FLOATS, MAX_RANK, Array, Buffer, Shape, raw

PIECE_BYTES = 256 * 1024

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


class _Irregular(Exception):
    """Ragged, empty or not JSON."""


def decode_value(value: Any, datatype: str, label: str) -> tuple[Shape, list[Buffer]]:
    """The shape and bytes of a value that json_body.parse returned."""
    if type(value) is not ArrayText:
        return values.decode_nested(value, datatype, label)
    try:
        return _decode_text(value, datatype, label)
    except _Irregular:
        span = value.start, value.end
        if sum(value.body.count(mark, *span) for mark in b",[") > value.max_values:
            raise InvalidRequest(
                f"{label}: the list is ragged, too deeply nested or not valid JSON; "
                "give every row the same length"
            ) from None
        return values.decode_nested(json_body.loads(value.body[slice(*span)]), datatype, label)


def _decode_text(text: ArrayText, datatype: str, label: str) -> tuple[Shape, list[Buffer]]:
    spans = list(_piece_spans(text))
    inner = text.start + 1, text.end - 1
    if text.body.find(b"[", *inner) < 0 and text.body.find(b"]", *inner) < 0:
        shape, depths = None, [1] * (len(spans) - 1)
    else:
        shape, depths = _nested_structure(text.body, spans)

    chunks, count = [], 0
    view, parser = memoryview(text.body), simdjson.Parser()
    for (start, end), before, after in zip(spans, [0, *depths], [*depths, 0], strict=True):
        piece = b"".join([b"[" * before, view[start:end], b"]" * after])
        try:
            chunk, length = _decode_piece(piece, datatype, parser)
        except values.BadValue as bad:
            raise bad.located(label, shape, offset=count) from None
        chunks.append(chunk)
        count += length
    if shape is not None and count != math.prod(shape):
        raise _Irregular
    return shape or (count,), chunks


def _piece_spans(text: ArrayText) -> Iterator[tuple[int, int]]:
    start = text.start
    while (comma := text.body.find(b",", start + PIECE_BYTES, text.end)) >= 0:
        yield start, comma
        start = comma + 1
    yield start, text.end


def _nested_structure(body: bytes, spans: list[tuple[int, int]]) -> tuple[Shape, list[int]]:
    """The shape, and how many lists are open between each two pieces."""
    outlines = [body[start:end].translate(None, _NOT_STRUCTURE) for start, end in spans]
    depths = np.cumsum([outline.count(b"[") - outline.count(b"]") for outline in outlines])
    outline = b",".join(outlines)
    rank = len(outline) - len(outline.lstrip(b"["))
    if rank > MAX_RANK:
        raise _Irregular
    # The first list at each depth gives that axis's length; the whole must be what they imply.
    shape: Shape = ()
    expected = b""
    for depth in range(1, rank + 1):
        width = outline.find(b"]" * depth) + depth - (rank - depth)
        length = max((width - 1) // (len(expected) + 1), 1)
        expected = b"[" + (expected + b",") * (length - 1) + expected + b"]"
        shape = (length, *shape)
    if outline != expected:
        raise _Irregular
    return shape, depths[:-1].tolist()


def _decode_piece(piece: bytes, datatype: str, parser: simdjson.Parser) -> tuple[Buffer, int]:
    array = _decode_fast(piece, datatype, parser)
    if array is not None and len(array):
        return raw(array), len(array)
    flat = [json_body.loads(piece)]
    while list in set(map(type, flat)):
        flat = [x for item in flat for x in (item if type(item) is list else [item])]
    if not flat:
        raise _Irregular
    return values.convert(flat, datatype), len(flat)


def _decode_fast(piece: bytes, datatype: str, parser: simdjson.Parser) -> Array | None:
    if datatype in FLOATS:
        if (wide := _parse(piece, "d", np.float64, parser)) is not None:
            narrow, doubtful = values.round_floats(wide, datatype)
            return None if len(doubtful) else narrow
    elif datatype == "UINT64":
        return _parse(piece, "u", np.uint64, parser)
    elif "INT" in datatype and (wide := _parse(piece, "i", np.int64, parser)) is not None:
        narrow = wide.astype(DTYPES[datatype], copy=False)
        return narrow if (narrow == wide).all() else None
    return None


def _parse(
    piece: bytes, kind: Literal["d", "i", "u"], dtype: type, parser: simdjson.Parser
) -> Array | None:
    try:
        document: Any = parser.parse(piece)
        return np.frombuffer(document.as_buffer(of_type=kind), dtype)
    except (ValueError, TypeError, RuntimeError):
        return None
