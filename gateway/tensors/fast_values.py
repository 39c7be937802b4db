"""Decodes the values in one piece of a long array with simdjson, or says that it is not sure."""

from typing import Any

import numpy as np
import simdjson

from gateway.tensors import values
from gateway.tensors.tensor import BYTES, DTYPES, FLOATS, Array, Buffer
from gateway.tensors.whole_numbers import exact_integers

_BOOL_CODES = bytes({ord("f"): 0, ord("t"): 1}.get(char, 2) for char in range(256))
# simdjson knows only finite numbers, so these stand in for the words. -Infinity must come first.
_STAND_INS = {b"-Infinity": -17e307, b"Infinity": 17e307, b"NaN": 16e307}


def decode(piece: Buffer, datatype: str) -> tuple[Array | None, Any]:
    """The values, or None if the reference decoder must decide. Also the parsed document.

    Raises ValueError, TypeError or RuntimeError if simdjson refuses the piece.
    """
    if datatype == BYTES:
        return None, None
    if datatype in FLOATS:
        return _floats(piece, datatype)
    document = simdjson.Parser().parse(piece)
    found = _booleans(piece) if datatype == "BOOL" else _integers(piece, document, datatype)
    return found, document


def _booleans(piece: Buffer) -> Array | None:
    """In valid JSON, these letters can spell only true and false."""
    codes = bytes(piece).translate(_BOOL_CODES, b"rueals[], \t\r\n")
    return None if 2 in codes else np.frombuffer(codes, bool)


def _integers(piece: Buffer, document: Any, datatype: str) -> Array | None:
    unsigned = datatype == "UINT64"
    wide: Array | None
    try:
        buffer = document.as_buffer(of_type="u" if unsigned else "i")
        wide = np.frombuffer(buffer, np.uint64 if unsigned else np.int64)
    except (TypeError, ValueError):
        wide = exact_integers(piece, _doubles(document), unsigned)
    if wide is None:
        return None
    narrow = wide.astype(DTYPES[datatype], copy=False)
    return narrow if unsigned or (narrow == wide).all() else None


def _doubles(document: Any) -> Array:
    return np.frombuffer(document.as_buffer(of_type="d"), np.float64)


def _floats(piece: Buffer, datatype: str) -> tuple[Array | None, Any]:
    try:
        document = simdjson.Parser().parse(piece)
        wide = _doubles(document)
    except (TypeError, ValueError):
        return _floats_with_words(bytes(piece), datatype)
    return _cast(wide, datatype), document


def _floats_with_words(text: bytes, datatype: str) -> tuple[Array | None, Any]:
    counts = dict.fromkeys(_STAND_INS, 0)
    for word, number in _STAND_INS.items():
        stand_in = b" %r    " % number  # the spaces keep a text such as 1NaN invalid
        for spelling in b'"%b"' % word, word:
            # A search for one byte is far faster than `replace`.
            if spelling[0] in text and word.lstrip(b"-")[0] in text:
                before, text = len(text), text.replace(spelling, stand_in)
                counts[word] += (len(text) - before) // (len(stand_in) - len(spelling))
    document = simdjson.Parser().parse(text)
    wide = _doubles(document).copy()
    places = {word: np.flatnonzero(wide == _STAND_INS[word]) for word in counts if counts[word]}
    for word, found in places.items():
        if len(found) != counts[word]:  # the caller has sent the stand-in itself
            return None, None
        wide[found] = 0
    narrow = _cast(wide, datatype)
    if narrow is not None:
        for word, found in places.items():
            narrow[found] = float(word)
    return narrow, document


def _cast(wide: Array, datatype: str) -> Array | None:
    largest = max(wide.max(initial=0), -wide.min(initial=0))
    fits = largest < values.OVERFLOW[datatype]
    return wide.astype(DTYPES[datatype], copy=False) if fits else None
