"""Whether two runs of one request gave the same answer.

Floats compare by a rule. All else must be equal: names, datatypes, shapes and other values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gateway.tensors.offload import stop_if_abandoned
from gateway.tensors.tensor import BYTES, FLOATS, Array, Tensor

DEFAULT_TOLERANCE = 1e-4
_BLOCK = 65_536  # values that are worked on at once, which bounds the memory
_ROUNDING = 1e-12  # of our own sums, so that `cosine: 1` can be met


@dataclass(frozen=True, slots=True)
class Rule:
    """How floats compare.

    tolerance: each value is within `value`, as both the absolute and the relative tolerance.
    cosine: each row has at least this cosine similarity.
    top: the `value` highest scores along the last axis are at the same places, in any order.
    """

    kind: Literal["tolerance", "cosine", "top"] = "tolerance"
    value: float = DEFAULT_TOLERANCE

    def __post_init__(self) -> None:
        if self.kind == "tolerance" and not 0 <= self.value < math.inf:
            raise ValueError("a tolerance is a number from 0 up, such as 0.0001")
        if self.kind == "cosine" and not 0 < self.value <= 1:
            raise ValueError("a cosine is above 0 and at most 1, such as 0.99")
        if self.kind == "top" and not (self.value >= 1 and self.value % 1 == 0):
            raise ValueError("top is a whole number from 1 up, such as 1")


@dataclass(frozen=True, slots=True)
class Comparison:
    agree: bool
    distance: float = 0.0  # for ranking: 0 if equal, infinite if there is no measure; never NaN
    reason: str = ""  # why they disagree. It holds no value of a tensor


SAME = Comparison(True)


def compare(
    rule: Rule, expected: Sequence[Tensor], found: Sequence[Tensor], batched: bool = False
) -> Comparison:
    """Gives the worst output's result. Its time grows with the tensors, so call it in a thread.

    The first of several axes holds the rows. `batched` says that a lone axis does so too.
    """
    ours, theirs = ({tensor.name: tensor for tensor in side} for side in (expected, found))
    if names := sorted(ours.keys() ^ theirs.keys()):
        what = "is missing" if names[0] in ours else "is new"
        return Comparison(False, math.inf, f'output "{names[0]}" {what}')
    results = []
    for name, tensor in ours.items():
        with np.errstate(all="ignore"):
            result = _compare_one(rule, tensor, theirs[name], batched)
        reason = "" if result.agree else f'output "{name}" {result.reason}'
        results.append(Comparison(result.agree, result.distance, reason))
    return worst(results)


def worst(results: Sequence[Comparison]) -> Comparison:
    return max(results, key=lambda each: (not each.agree, each.distance), default=SAME)


def _compare_one(rule: Rule, expected: Tensor, found: Tensor, batched: bool) -> Comparison:
    if found.datatype != expected.datatype:
        return Comparison(False, math.inf, f"is {found.datatype}, not {expected.datatype}")
    if found.shape != expected.shape:
        reason = f"has the shape {list(found.shape)}, not {list(expected.shape)}"
        return Comparison(False, math.inf, reason)
    if _equal(expected, found):
        return SAME
    if expected.datatype not in FLOATS:
        share = 1.0 if expected.datatype == BYTES else _unequal(expected.array(), found.array())
        return Comparison(not share, share, "is not equal")
    ours, theirs = expected.array(), found.array()
    if rule.kind == "tolerance":
        return _by_tolerance(rule.value, ours, theirs)
    row = expected.shape[1:] if batched or len(expected.shape) > 1 else expected.shape
    axes = [length for length in row if length > 1]
    if not axes:
        # A lone number has no direction and no rank, so those rules would pass anything.
        result = _by_tolerance(DEFAULT_TOLERANCE, ours, theirs)
        reason = f"{result.reason}; with one value a row, {rule.kind} does not apply"
        return Comparison(result.agree, result.distance, reason)
    width = math.prod(axes) if rule.kind == "cosine" else axes[-1]
    ours, theirs = ours.reshape(-1, width), theirs.reshape(-1, width)
    if rule.kind == "cosine":
        return _by_cosine(rule.value, ours, theirs)
    return _by_top(min(int(rule.value), width - 1), ours, theirs)  # all of them would always match


def _equal(expected: Tensor, found: Tensor) -> bool:
    ours, theirs = (np.frombuffer(each.data(), np.uint8) for each in (expected, found))
    return len(ours) == len(theirs) and not _unequal(ours, theirs)


def _unequal(ours: Array, theirs: Array) -> float:
    """The share of the values that differ."""
    counts = (np.count_nonzero(ours[part] != theirs[part]) for part in _parts(len(ours), _BLOCK))
    return sum(counts) / max(len(ours), 1)


def _by_tolerance(tolerance: float, ours: Array, theirs: Array) -> Comparison:
    distance = 0.0
    for a, b in _columns(ours[None], theirs[None]):
        if not _zero_infinities(a, b):
            return _NOT_FINITE
        distance = max(distance, float((np.abs(a - b) / (1 + np.abs(a))).max()))
    reason = f"differs by more than the tolerance of {tolerance:g}"
    return Comparison(distance <= tolerance, distance, reason)


def _by_cosine(least: float, ours: Array, theirs: Array) -> Comparison:
    lowest, row = 1.0, 0
    for rows in _rows(ours):
        # Each row is scaled to 1 first, since the squares of FP64 can overflow or vanish.
        scales = np.zeros((2, len(ours[rows]), 1))
        for a, b in _columns(ours[rows], theirs[rows]):
            if not _zero_infinities(a, b):
                return _NOT_FINITE
            scales = np.maximum(scales, np.abs([a, b]).max(axis=2, keepdims=True))
        zero = scales[..., 0] == 0
        scales[zero] = 1
        sums = np.zeros((3, len(ours[rows])))
        for a, b in _columns(ours[rows], theirs[rows]):
            _zero_infinities(a, b)
            a, b = a / scales[0], b / scales[1]
            sums += [(a * b).sum(axis=1), (a * a).sum(axis=1), (b * b).sum(axis=1)]
        cosines = np.where(zero.any(axis=0), zero.all(axis=0), sums[0] / np.sqrt(sums[1] * sums[2]))
        if cosines.min() < lowest:
            lowest, row = float(cosines.min()), rows.start + int(cosines.argmin())
    reason = f"has a cosine below {least:g} in row {row + 1}"
    return Comparison(lowest >= least - _ROUNDING, 1 - lowest, reason)


def _by_top(count: int, ours: Array, theirs: Array) -> Comparison:
    """A tie in the expected scores may fall either way. A new tie for the last place disagrees."""
    wrong = 0
    for rows in _rows(ours):
        last_a, last_b = _last_place(ours[rows], count), _last_place(theirs[rows], count)
        differ = np.zeros(len(last_a), bool)
        for a, b in _columns(ours[rows], theirs[rows]):
            if (np.isnan(a) != np.isnan(b)).any():
                return _NOT_FINITE
            differ |= (((a < last_a) & (b >= last_b)) | ((a > last_a) & (b < last_b))).any(axis=1)
        wrong += int(differ.sum())
    reason = f"has another top {count} in {wrong} of {len(ours)} items"
    return Comparison(not wrong, wrong / len(ours), reason)


def _last_place(rows: Array, count: int) -> Array:
    """The lowest of each row's `count` highest values, as a column."""
    best = np.empty((len(rows), 0))
    for part in _parts(rows.shape[1], max(_BLOCK, count)):
        best = np.hstack([best, np.fmax(rows[:, part].astype(np.float64), -np.inf)])  # NaN is last
        best = np.partition(best, -count, axis=1)[:, -count:]
    return best[:, :1]


_NOT_FINITE = Comparison(False, math.inf, "has NaN or infinity in other places")


def _zero_infinities(a: Array, b: Array) -> bool:
    """Sets NaN and the infinities to 0. False if the two sides do not have the same ones."""
    odd = ~(np.isfinite(a) & np.isfinite(b))
    same = np.array_equal(a[odd], b[odd], equal_nan=True)
    a[odd] = b[odd] = 0
    return same


def _rows(matrix: Array) -> Iterator[slice]:
    return _parts(len(matrix), max(_BLOCK // matrix.shape[1], 1))


def _columns(ours: Array, theirs: Array) -> Iterator[tuple[Array, Array]]:
    """Copies as FP64, a block at a time."""
    for part in _parts(ours.shape[1], _BLOCK):
        yield ours[:, part].astype(np.float64), theirs[:, part].astype(np.float64)


def _parts(length: int, step: int) -> Iterator[slice]:
    for start in range(0, length, step):
        stop_if_abandoned()
        yield slice(start, start + step)
