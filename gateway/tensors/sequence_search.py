"""Finds out which sequences a body could be a step of, far more cheaply than by parsing it."""

import re

from gateway.tensors.tensor import Buffer, cut

SLICE_BYTES = 4 * 1024 * 1024

_KEY = b"sequence_id"  # JSON, forms and protobuf all hold it as these bytes
_KEY_AND_ID = re.compile(rb'(?<=")sequence_id"\s*:\s*(?:(\d{1,20})[\s,}]|"([^"\\]*)")')
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6[3459eE]|7[135])")  # JSON may spell the key so
_OVERLAP = 256  # room for a key and its id at the end of a slice
_MAX_MENTIONS = 16


class SequenceSearch:
    """Rules out a sequence only where that is certain."""

    def __init__(self, body: list[Buffer]) -> None:
        self._body = body
        self._searched = 0
        self._ids: list[int | str] = []  # that stand after the key anywhere in the body
        self._unsure = False
        self.done = False

    def could_be(self, sequence: object) -> bool:
        return not self.done or self._unsure or sequence in self._ids

    def advance(self) -> int:
        """Searches the next slice, and returns its size."""
        # The list is copied, because the thread that parses the body may join its chunks.
        start = max(self._searched - 1, 0)
        text = b"".join(cut(self._body[:], start, self._searched + SLICE_BYTES + _OVERLAP))
        first = self._searched - start
        self._unsure = not self._read_ids(text, first, first + SLICE_BYTES)
        self._searched += SLICE_BYTES
        self.done = self._unsure or len(text) <= first + SLICE_BYTES
        return len(text)

    def _read_ids(self, text: bytes, start: int, end: int) -> bool:
        """Whether it could read the id of every key that begins in this range."""
        # A search for one byte is far faster, and arrays of numbers have neither of these.
        if b"\\" in text and _ESCAPED_LETTER.search(text):
            return False
        while b"q" in text and start <= (at := text.find(_KEY, start)) < end:
            found = _KEY_AND_ID.match(text, at)
            if not found or len(self._ids) == _MAX_MENTIONS:
                return False
            self._ids.append(int(found[1]) if found[1] else found[2].decode(errors="replace"))
            start = at + 1
        return True
