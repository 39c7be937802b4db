"""Reads a number as it was typed: whole and exactly, or not at all."""

import math
import re
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any

# The JSON Schema holds these patterns too, so they keep to what JavaScript understands.
_DIGITS = r"\d+(?:_\d+)*"
DECIMAL = rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?\d+)?"
_OTHER_BASE = r"[-+]?0(?:x[0-9a-fA-F]+(?:_[0-9a-fA-F]+)*|o[0-7]+(?:_[0-7]+)*|b[01]+(?:_[01]+)*)"
NUMBER = rf"(?:{_OTHER_BASE}|{DECIMAL})"
# A lone `e` is more likely half an exponent than exabytes.
SIZE = rf"({NUMBER})\s*(?:([kmgtpKMGTPE]|e(?=[iIbB]))([iI])?)?([bB](?:[iI][tT])?)?"

_MAX_DIGITS = 400  # more than any float has, and few enough to compute with at once
_MAX_EXPONENT = 300


class Numeral(str):
    """A number in YAML or JSON, left as text: `010` or `2024_01` may be a mode or a name."""


def as_typed(text: str) -> int | float | Numeral:
    """A Python number only if that prints as the same text, so that nothing is lost."""
    if len(text) <= _MAX_DIGITS and re.fullmatch(DECIMAL, text):
        number = int(text) if text.lstrip("-").isdigit() else float(text)
        if repr(number) == text:
            return number
    return Numeral(text)


def read_decimal(text: str) -> Decimal | None:
    if len(text) > _MAX_DIGITS or not re.fullmatch(NUMBER, text):
        return None
    try:
        return Decimal(int(text, 0) if re.fullmatch(_OTHER_BASE, text) else text)
    except InvalidOperation:  # an exponent of twenty digits
        return None


def read_number(value: object, expected: str = "a number, such as 2000 or 2e3") -> Decimal:
    number = read_decimal(str(value).strip()) if isinstance(value, str | int | float) else None
    if number is None:
        raise ValueError(f"expected {expected}")
    if abs(number.adjusted()) > _MAX_EXPONENT:
        raise ValueError("its exponent is far out of range; check the digits after the e")
    return number


def read_millis(value: object) -> Decimal:
    return read_number(value, "a number of milliseconds with no unit, such as 30000 for 30 s")


def read_size(value: object) -> int:
    expected = "one number, with or without a unit, such as 2000000, 64MB, 128MiB or 128Mi"
    if not (match := re.fullmatch(SIZE, str(value).strip())):
        raise ValueError(f"expected {expected}")
    number, prefix, binary, unit = (part.lower() for part in match.groups(""))
    power = "kmgtpe".index(prefix) + 1 if prefix else 0
    size = Fraction(read_number(number, expected)) * (1024 if binary else 1000) ** power
    size /= 8 if unit == "bit" else 1
    if size.denominator != 1 and not prefix:  # 1.2GiB is as near as bytes come
        raise ValueError(f"that is no whole number of bytes; write {math.ceil(size)}")
    return int(size)


def with_typed_parameters(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Turns numerals into numbers where no datatype will say what they are.

    That is in a probe's parameters, and in a JSON object that it sends or expects as text.
    """
    if isinstance(value, dict):
        return {key: with_typed_parameters(each, (*path, key)) for key, each in value.items()}
    if isinstance(value, list):
        return [with_typed_parameters(each, path) for each in value]
    if not isinstance(value, Numeral):
        return value
    match path:
        case ("models", _, "probe", "inputs" | "outputs", _, "file" | "b64"):
            pass
        case ("models", _, "probe", "parameters", _) | ("models", _, "probe", _, _, _, *_):
            if (number := read_decimal(value)) is not None and math.isfinite(number):
                is_whole = re.fullmatch(rf"{_OTHER_BASE}|[-+]?{_DIGITS}", value)
                return int(number) if is_whole else float(number)
    return str(value)
