"""The fast decoder for short lists of floats, on which numpy's overhead outweighs its speed."""

import math
import struct
from decimal import Decimal
from typing import Any

CODES = {"FP16": "e", "FP32": "f", "FP64": "d"}

_NUMBERS = {int, Decimal}
_FURTHER, _NEARER = (1 + 2**-52).__mul__, (1 - 2**-52).__mul__


def pack(flat: list[Any], datatype: str) -> bytes | None:
    """None if the reference decoder must decide: a value is invalid, or may round wrongly here."""
    if not _NUMBERS.issuperset(map(type, flat)):
        return None
    layout = f"<{len(flat)}{CODES[datatype]}"
    try:
        wide = list(map(float, flat))
        if not math.isfinite(2 * sum(map(abs, wide))):
            return None
        if datatype == "FP64":
            return struct.pack(layout, *wide)
        # Rounding twice, to a double and then to the datatype, can be wrong. But the exact decimal
        # lies between its double's two neighbours. If both round to one value, so does the decimal.
        packed = struct.pack(layout, *map(_FURTHER, wide))
        return packed if packed == struct.pack(layout, *map(_NEARER, wide)) else None
    except OverflowError:
        return None
