"""The fast decoder for long JSON arrays of numbers or booleans.

simdjson parses the text a piece at a time, so that memory stays small and other threads can run.
It flattens nested lists, so the shape is checked separately, on the outline. The outline is the
text with only its brackets and commas: that of `[[1,2],[3,4]]` is `[[,],[,]]`.

If simdjson refuses a piece, or a value does not fit, the piece goes to the reference decoder in
values.py. That decoder decides, and writes the error message.
"""

import math
import re
from typing import Any

import numpy as np

from gateway.errors import InvalidRequest
from gateway.tensors import fast_values, json_body, values
from gateway.tensors.json_body import ArrayText
from gateway.tensors.json_faults import NotJson, check_brackets
from gateway.tensors.offload import require_thread, stop_if_abandoned
from gateway.tensors.tensor import MAX_RANK, Buffer, Shape, raw

WHOLE_BYTES = 4 * 1024 * 1024  # text up to this size is one piece: splitting it is 10% slower
PIECE_BYTES = 512 * 1024
# The piece size once the reference decoder has been needed, because it is 100 times slower.
SLOW_PIECE_BYTES = 64 * 1024
# From this row length on, the outline is built from the parsed rows. For shorter rows it is faster
# to strip the numbers from the text.
LONG_ROW_BYTES = 512

_SPARSE_GAP_BYTES = 2048  # brackets further apart than this are counted faster by find than numpy
_OPENING = re.compile(rb"(?:\[\s*+){1,64}")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


class _Irregular(Exception):
    """The array is ragged, empty or not valid JSON."""


def decode_value(value: Any, datatype: str, label: str) -> tuple[Shape, list[Buffer]]:
    """The shape and bytes of a value that json_body.parse returned."""
    if type(value) is not ArrayText:
        return values.decode_nested(value, datatype, label)
    try:
        return _decode_text(value, datatype, label)
    except (_Irregular, NotJson) as fault:  # only the whole array can say where its mistake is
        require_thread()
        span = value.start, value.end
        if json_body.count_values(value.body, *span, value.max_values) > value.max_values:
            check_brackets(value.body, *span)
            if isinstance(fault, NotJson):
                raise
            raise InvalidRequest(
                f"{label}: the list is ragged, too deeply nested or not valid JSON; "
                "give every row the same length"
            ) from None
        return values.decode_nested(value.load(), datatype, label)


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
        # Adding the missing brackets at both ends makes the piece a JSON document of its own.
        whole = b"".join([b"[" * depth, piece, b"]" * after]) if depth or after else piece
        decoded, outline = _decode_fast(whole, datatype, rank, depth + opens)
        if decoded is None and piece_bytes > SLOW_PIECE_BYTES:
            require_thread()
            piece_bytes = SLOW_PIECE_BYTES
            continue
        outline = outline or bytes(whole).translate(None, _NOT_STRUCTURE)
        outlines.append(outline[depth : len(outline) - after])
        origin, start, depth = start - depth, end + 1, after
        if fault is None:
            try:
                chunk, length = decoded or _decode_slowly(bytes(whole), datatype)
            except values.BadValue as bad:
                fault = bad  # raised below, because its position depends on the shape
            except NotJson as error:
                raise NotJson(error.cause, text.body, origin + error.offset) from None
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
    """Does the same as bytes.count, several times faster."""
    at = body.find(mark, start, end)
    for count in range(MAX_RANK + (end - start) // _SPARSE_GAP_BYTES):
        if at < 0:
            return count
        at = body.find(mark, at + 1, end)
    return np.count_nonzero(np.frombuffer(body, np.uint8, end - start, start) == mark[0])


def _shape(outline: bytes, rank: int) -> Shape:
    """The first list at each depth gives that axis's length. All others must have the same."""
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
    """Returns the values with their count, and the outline.

    The values are None if any may be wrong. The outline is None unless it is cheap to build.
    """
    try:
        found, document = fast_values.decode(piece, datatype)
        if found is None:
            return None, None
        outline = _outline(document, rank) if lists * LONG_ROW_BYTES <= len(piece) else None
    except (ValueError, TypeError, RuntimeError):
        return None, None
    if outline and outline.count(b"[") != lists:  # some lists are nested deeper than the first row
        outline = None
    return (raw(found), len(found)), outline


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
