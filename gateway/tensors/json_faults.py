"""Says what is wrong with text that is not JSON, and where."""

import codecs
import json

import numpy as np

from gateway.errors import InvalidRequest, quoted

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_NEAR = 20  # characters that are quoted on each side
_SCANNED_AT_ONCE = 2**20
_NO_COMMA, _NO_KEY = "Expecting ',' delimiter", "Expecting property name enclosed in double quotes"
# By Python's message and the character that it met. It blames a comma for most missing brackets.
_CAUSES = {
    (_NO_COMMA, ""): "a closing } or ] is missing",
    (_NO_COMMA, "]"): "a closing } is missing",
    (_NO_COMMA, "}"): "a closing ] is missing",
    (_NO_COMMA, ":"): "an opening {, a closing ] or a comma is missing before this key",
    (_NO_KEY, ""): "a closing } is missing",
    (_NO_KEY, "{"): "a closing } or a key is missing",
    (_NO_KEY, "}"): "a comma has nothing after it",
    ("Extra data", ":"): "an opening { is missing",
    ("Extra data", ","): "an opening { is missing, or a } comes too early",
    ("Extra data", "}"): "an opening { is missing, or a } is one too many",
}


class NotJson(InvalidRequest):
    def __init__(self, cause: str, text: bytes, offset: int) -> None:
        """`offset` is in bytes of `text`."""
        super().__init__(f"the body is not valid JSON: {cause} {_place(text, offset)}")
        self.cause, self.offset = cause, offset


def _place(text: bytes, offset: int) -> str:
    first = len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)
    before = text[max(offset - 4 * _NEAR, first) : offset].decode(errors="ignore")
    near = before[-_NEAR:] + text[offset : offset + 4 * _NEAR].decode(errors="ignore")[:_NEAR]
    if not near:
        return "(it is empty)"
    line, column = 1, 1
    for start in range(first, offset, _SCANNED_AT_ONCE):  # so that other threads can run
        piece = text[start : min(start + _SCANNED_AT_ONCE, offset)]
        line += (ends := piece.count(b"\n"))
        last = piece[piece.rfind(b"\n") + 1 :].translate(None, _CONTINUATION_BYTES)
        column = (1 if ends else column) + len(last)
    return f"at line {line}, column {column}" + f", near {quoted(near)}" * bool(near.strip())


def check_brackets(text: bytes, start: int, end: int) -> None:
    """For an array of numbers that is too long to parse whole. Raises if they do not pair up."""
    depth, rank, too_deep = 0, 0, None
    for at in range(start, end, _SCANNED_AT_ONCE):
        piece = np.frombuffer(text, np.uint8, min(_SCANNED_AT_ONCE, end - at), at)
        steps = (piece == ord("[")).astype(np.int32) - (piece == ord("]"))
        depths = depth + steps.cumsum()
        rank = rank or int(depths[((steps <= 0) & (piece > ord(" "))).argmax()])
        if (closed := at + int((depths == 0).argmax()) + 1) < end and not depths.all():
            raise NotJson("an opening [ is missing, or a ] comes too early", text, closed)
        if too_deep is None and depths.max() > rank:
            too_deep = at + int((depths > rank).argmax())
        depth = int(depths[-1])
    if depth:
        raise NotJson("a closing ] is missing", text, too_deep or end)


def cause_of(error: json.JSONDecodeError) -> str:
    met = error.doc[error.pos : error.pos + 1]
    return _CAUSES.get((error.msg, met), error.msg.removesuffix(" at"))
