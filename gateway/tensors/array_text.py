"""The fast decoder for long JSON arrays of numbers.

simdjson parses the text a piece at a time, so that memory stays small and other threads get
their turn. It flattens whatever it is given, so the shape is checked apart, on the outline:
the brackets and commas alone. Any piece that it refuses or leaves in doubt goes to the reference
decoder, which has the last word and writes the message.
"""

import math
import re
from typing import Any

import numpy as np
import simdjson

from gateway.errors import InvalidRequest
from gateway.tensors import few_floats, json_body, values
from gateway.tensors.json_body import ArrayText
from gateway.tensors.offload import require_thread, stop_if_abandoned
from gateway.tensors.tensor import BYTES, DTYPES, FLOATS, MAX_RANK, Buffer, Shape, raw

WHOLE_BYTES = 4 * 1024 * 1024  # to cut a shorter text would cost a tenth of the rate
PIECE_BYTES = 512 * 1024
SLOW_PIECE_BYTES = 64 * 1024  # from the first doubt on, as the reference is a hundred times slower
LONG_ROW_BYTES = 512  # for shorter rows, to filter the text is quicker than to walk them

_HOP_BYTES = 2048  # where marks lie further apart, to hop between them is quicker still
_OPENING = re.compile(rb"(?:\[\s*+){1,64}")
_WIDE = {"d": np.float64, "i": np.int64, "u": np.uint64}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


class _Irregular(Exception):
    """Ragged, empty or not JSON."""


def decode_value(value: Any, datatype: str, label: str) -> tuple[Shape, list[Buffer]]:
    """The shape and bytes of a value that json_body.parse returned."""
    if type(value) is not ArrayText:
        if datatype in few_floats.CODES:
            shape, flat = values.flatten(value, label)
            if packed := few_floats.pack(flat, datatype):
                return shape, [packed]
        return values.decode_nested(value, datatype, label)
    try:
        return _decode_text(value, datatype, label)
    except _Irregular:
        require_thread()
        span = value.start, value.end
        if json_body.count_values(value.body, *span, value.max_values) > value.max_values:
            raise InvalidRequest(
                f"{label}: the list is ragged, too deeply nested or not valid JSON; "
                "give every row the same length"
            ) from None
        return values.decode_nested(json_body.loads(value.body[slice(*span)]), datatype, label)


def _decode_text(text: ArrayText, datatype: str, label: str) -> tuple[Shape, list[Buffer]]:
    opening = _OPENING.match(text.body, text.start)
    rank = opening[0].count(b"[") if opening else 0
    if rank > MAX_RANK:
        raise _Irregular
    chunks, outlines = [], []
    count = depth = 0
    fault = None
    start = text.start
    piece_bytes = WHOLE_BYTES if text.end - start <= WHOLE_BYTES else PIECE_BYTES
    while start <= text.end:
        stop_if_abandoned()
        comma = text.body.find(b",", start + piece_bytes, text.end)
        end = text.end if comma < 0 else comma
        piece = memoryview(text.body)[start:end]
        opens = _count(text.body, b"[", start, end)
        after = 0 if comma < 0 else depth + opens - _count(text.body, b"]", start, end)
        if comma >= 0 and not 0 < after <= rank:
            raise _Irregular
        # Closed at both ends, the piece is a document of its own.
        whole = b"".join([b"[" * depth, piece, b"]" * after]) if depth or after else piece
        decoded, outline = _decode_fast(whole, datatype, rank, depth + opens)
        if decoded is None and piece_bytes > SLOW_PIECE_BYTES:
            require_thread()
            piece_bytes = SLOW_PIECE_BYTES
            continue
        outline = outline or bytes(whole).translate(None, _NOT_STRUCTURE)
        outlines.append(outline[depth : len(outline) - after])
        start, depth = end + 1, after
        if fault is None:
            try:
                chunk, length = decoded or _decode_slowly(bytes(whole), datatype)
            except values.BadValue as bad:
                fault = bad  # where it lies can be told once the shape is known
            else:
                chunks.append(chunk)
                count += length
    shape = _shape(b",".join(outlines), rank)
    if fault:
        raise fault.located(label, shape, offset=count)
    if count != math.prod(shape):
        raise _Irregular
    return shape, chunks


def _count(body: bytes, mark: bytes, start: int, end: int) -> int:
    """Several times faster than bytes.count."""
    at = body.find(mark, start, end)
    for count in range(MAX_RANK + (end - start) // _HOP_BYTES):
        if at < 0:
            return count
        at = body.find(mark, at + 1, end)
    return np.count_nonzero(np.frombuffer(body, np.uint8, end - start, start) == mark[0])


def _shape(outline: bytes, rank: int) -> Shape:
    """The first list at each depth gives that axis's length; the rest must agree."""
    shape: Shape = ()
    expected = b""
    for depth in range(1, rank + 1):
        width = outline.find(b"]" * depth) + depth - (rank - depth)
        length = max((width - 1) // (len(expected) + 1), 1)
        expected = b"[" + (expected + b",") * (length - 1) + expected + b"]"
        shape = (length, *shape)
    if outline != expected:
        raise _Irregular
    return shape


def _decode_fast(
    piece: Buffer, datatype: str, rank: int, lists: int
) -> tuple[tuple[Buffer, int] | None, bytes | None]:
    """The values unless any is in doubt, and the outline if the parsed piece gives it cheaply."""
    if datatype in ("BOOL", BYTES):
        return None, None
    kind = "d" if datatype in FLOATS else "u" if datatype == "UINT64" else "i"
    try:
        document: Any = simdjson.Parser().parse(piece)
        wide = np.frombuffer(document.as_buffer(of_type=kind), _WIDE[kind])
        outline = _outline(document, rank) if lists * LONG_ROW_BYTES <= len(piece) else None
    except (ValueError, TypeError, RuntimeError):
        return None, None
    if outline and outline.count(b"[") != lists:  # some lie deeper than the first row
        outline = None
    if datatype in FLOATS:
        narrow, doubtful = values.round_floats(wide, datatype)
        exact = not len(doubtful)
    else:
        narrow = wide.astype(DTYPES[datatype], copy=False)
        exact = bool((narrow == wide).all())
    return (raw(narrow), len(narrow)) if exact else None, outline


def _outline(lists: Any, rank: int) -> bytes:
    if rank == 1:
        return b"[%b]" % (b"," * (len(lists) - 1))
    if rank == 2 and len(lengths := set(map(len, lists))) == 1:
        return b"[%b]" % b",".join([b"[%b]" % (b"," * (lengths.pop() - 1))] * len(lists))
    return b"[%b]" % b",".join([_outline(inner, rank - 1) for inner in lists])


def _decode_slowly(piece: bytes, datatype: str) -> tuple[Buffer, int]:
    flat = [json_body.loads(piece)]
    for _ in range(MAX_RANK + 1):
        if list not in set(map(type, flat)):
            return values.convert(flat, datatype), len(flat)
        flat = [x for item in flat for x in (item if type(item) is list else [item])]
    raise _Irregular
