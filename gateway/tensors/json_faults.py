"""Says what is wrong with text that is not JSON, and where."""

import codecs
import json

from gateway.errors import InvalidRequest, quoted

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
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
    def __init__(self, cause: str, near: str, offset: int, place: str = "") -> None:
        """`offset` is in bytes of the text that was parsed, which may be a part of the body."""
        where = f"{place}near {quoted(near)}" if near.strip() else place[:-2] or "(it is empty)"
        super().__init__(f"the body is not valid JSON: {cause} {where}")
        self.cause, self.near, self.offset = cause, near, offset

    def at(self, body: bytes, offset: int) -> "NotJson":
        """The same, with the line and the column of that byte."""
        if offset <= len(codecs.BOM_UTF8) and not self.near.strip():
            return self
        line = body.count(b"\n", 0, offset) + 1
        before = body[body.rfind(b"\n", 0, offset) + 1 : offset].removeprefix(codecs.BOM_UTF8)
        column = len(before.translate(None, _CONTINUATION_BYTES)) + 1
        return NotJson(self.cause, self.near, offset, f"at line {line}, column {column}, ")

    def without_place(self) -> "NotJson":
        return NotJson(self.cause, self.near, self.offset)


def cause_of(error: json.JSONDecodeError) -> str:
    met = error.doc[error.pos : error.pos + 1]
    return _CAUSES.get((error.msg, met), error.msg.removesuffix(" at"))
