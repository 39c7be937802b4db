"""Reads whole numbers that are written as floats, such as 3.0 or 3e2, quickly and exactly.

A double cannot show that 3.0000000000000000001 is a fraction, nor hold 9007199254740993.0. So the
text is examined too, with one mask over all its characters for each question.
"""

from typing import Any, Literal

import numpy as np
import simdjson

from gateway.tensors.tensor import Array, Buffer

_POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)
_CACHED_BYTES = 64 * 1024  # masks over this much text stay in the processor's cache


class Digits:
    """The digits in valid JSON text that holds only numbers and lists."""

    def __init__(self, text: Buffer) -> None:
        self._chars = chars = np.frombuffer(text, np.uint8)
        self._mantissa = chars - np.uint8(ord(".")) < 12  # the point, a slash and the digits
        self._nonzero = chars - np.uint8(ord("1")) < 9
        if (letter := chars | 0x20 == ord("e")).any():
            letter[1:] |= letter[:-1]  # covers the exponent's sign
            self._nonzero &= ~_fill(letter, letter | self._mantissa)
        self._from_first = _fill(self._nonzero, self._mantissa)

    def are_few(self) -> bool:
        """Whether no number has over 15 significant digits. Such numbers differ as doubles too."""
        run = self._from_first
        for step in 1, 2, 4, 8:
            run = run[step:] & run[:-step]
        return not (run & self._nonzero[15:]).any()

    def count_nonzero(self) -> int:
        return np.count_nonzero(self._from_first[1:] > self._from_first[:-1])

    def significands(self) -> Array:
        """For each number but 0, its digits as an integer: 25 for -0.0250e7."""
        keep = _fill(self._nonzero, self._from_first, backwards=True)
        chars = self._chars * keep
        chars[1:] += (keep[:-1] > keep[1:]) * np.uint8(ord(","))
        digits = chars.tobytes().translate(None, b"\0.")
        document: Any = simdjson.Parser().parse(b"[%b0]" % digits)
        return np.frombuffer(document.as_buffer(of_type="u"), np.uint64)[:-1]


def _fill(seeds: Array, runs: Array, backwards: bool = False) -> Array:
    """Marks each run from its first seed to its end. The carry of one long addition does that."""
    order: Literal["big", "little"] = "big" if backwards else "little"
    seed_bits, run_bits = (
        int.from_bytes(np.packbits(mask, bitorder=order).data, order) for mask in (seeds, runs)
    )
    filled = ((run_bits + seed_bits) ^ run_bits | seed_bits) & run_bits
    packed = np.frombuffer(filled.to_bytes((len(runs) + 7) // 8, order), np.uint8)
    return np.unpackbits(packed, count=len(runs), bitorder=order).view(bool)


def _only_point_zero(text: Buffer) -> bool:
    """Whether every number is written as 3 or 3.0. That is the usual case, and the cheapest."""
    chars = np.frombuffer(text, np.uint8)
    for start in range(0, len(chars), _CACHED_BYTES):
        part = chars[start : start + _CACHED_BYTES + 2]
        more_digits = (part[1:-1] != ord("0")) | (part[2:] - np.uint8(ord("0")) < 10)
        if (more_digits & (part[:-2] == ord("."))).any() or (part | 0x20 == ord("e")).any():
            return False
    return True


def exact_integers(text: Buffer, doubles: Array, unsigned: bool) -> Array | None:
    """The numbers in `text` as 64-bit integers, or None if one is a fraction or does not fit.

    `doubles` are the same numbers, rounded. May raise as simdjson does.
    """
    lowest = doubles.min(initial=0)
    largest = max(doubles.max(initial=0), -lowest)
    if largest > 2.0**64 or (unsigned and lowest < 0):
        return None
    if largest < 2.0**53 and _only_point_zero(text):
        return doubles.astype(np.int64)
    digits = Digits(text)
    if digits.count_nonzero() != np.count_nonzero(nonzero := doubles != 0):  # as with 1e-999
        return None
    if largest < 2.0**53 and digits.are_few():
        whole = doubles.astype(np.int64)
        return whole if (whole == doubles).all() else None

    # Each number is its significand times a power of ten, and the double shows which power.
    significands, sizes = digits.significands(), np.abs(doubles[nonzero])
    exponents = np.rint(np.log10((sizes / significands).clip(0.1).astype(np.float32)))
    if exponents.min(initial=0) < 0:
        return None
    exact = significands * _POWERS_OF_TEN[exponents.astype(np.intp)]
    if largest == 2.0**64 and (exact < sizes / 2).any():  # it has wrapped around
        return None
    whole = np.zeros(len(doubles), np.uint64)
    whole[nonzero] = exact
    if unsigned:
        return whole
    if largest >= 2.0**63 and (whole > np.uint64(2**63 - 1) + (doubles < 0)).any():
        return None
    return whole.view(np.int64) * np.sign(doubles).astype(np.int64)
