"""Sums up a replay, in memory that does not grow with it. No I/O."""

import heapq
import math
from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from gateway.batch.progress import counted
from gateway.tensors.compare import Comparison

_MOST_NAMED = 10


class Latencies:
    def __init__(self) -> None:
        self._counts = Counter[float]()  # to three digits

    def add(self, ms: float) -> None:
        self._counts[float(f"{ms:.3g}")] += 1

    def at(self, share: float) -> float:
        values = sorted(self._counts)
        totals = list(accumulate(self._counts[value] for value in values))
        return values[bisect_left(totals, share * totals[-1])]

    def __str__(self) -> str:
        return f"p50 {self.at(0.5):,.1f} ms, p99 {self.at(0.99):,.1f} ms"


class Report:
    def __init__(self, skipped: Counter[str]) -> None:
        self.done = self.agree = self.differ = 0
        self._skipped = skipped
        self._errors = Counter[str]()  # by code
        self._first_errors: dict[str, str] = {}
        self._failed_before = Counter[bool]()  # by whether they have failed again
        self._furthest: list[tuple[float, int, str, str]] = []
        self._latencies = [Latencies() for _ in range(4)]

    @property
    def errors(self) -> int:
        return self._errors.total()

    @property
    def passed(self) -> bool:
        return bool(self.agree) and not (self.differ or self.errors)

    def skip(self, why: str, count: int = 1) -> None:
        self.done += count
        self._skipped[why] += count

    def fail(self, request_id: str, code: str, message: str) -> None:
        self.done += 1
        code = code if code in self._errors or len(self._errors) < _MOST_NAMED else "other"
        self._errors[code] += 1
        self._first_errors.setdefault(code, f"{request_id}: {message}" if request_id else message)

    def failed_before(self, again: bool) -> None:
        """There is no answer to compare with, so it counts for neither side."""
        self.done += 1
        self._failed_before[again] += 1

    def time(self, before: float, now: float, triton_before: float, triton_now: float) -> None:
        for each, ms in zip(self._latencies, (before, now, triton_before, triton_now), strict=True):
            each.add(ms)

    def compared(self, request_id: str, result: Comparison) -> None:
        self.done += 1
        if result.agree:
            self.agree += 1
            return
        self.differ += 1
        heapq.heappush(self._furthest, (result.distance, -self.done, request_id, result.reason))
        if len(self._furthest) > _MOST_NAMED:
            heapq.heappop(self._furthest)

    def lines(self) -> list[str]:
        lines = ["Nothing could be compared."]
        if judged := self.agree + self.differ + self.errors:
            share = self.agree * 1000 // judged / 10  # rounded down, so that 100% means all
            lines = [
                f"Agreement: {self.agree:,} of {counted(judged, 'request')} ({share:g}%). "
                f"Differing: {self.differ:,}. Errors: {self.errors:,}."
            ]
        if self.agree or self.differ:
            before, now, triton_before, triton_now = self._latencies
            lines.append(f"Latency when captured: {before}. In Triton: {triton_before}.")
            lines.append(f"Latency when replayed: {now}. In Triton: {triton_now}.")
        if self._furthest:
            lines.append("These differ most:")
        for distance, _, request_id, reason in sorted(self._furthest, reverse=True):
            by = f" (distance {distance:.3g})" if math.isfinite(distance) else ""
            lines.append(f"  {request_id}: {reason}{by}")
        for code, count in self._errors.most_common():
            lines.append(f"Failed with {code}: {count:,}. The first is {self._first_errors[code]}")
        if before_count := self._failed_before.total():
            again = self._failed_before[True]
            lines.append(
                f"Not compared, since they had failed: {before_count:,}. "
                f"Of those, {again:,} failed again, and {before_count - again:,} got an answer."
            )
        lines += [f"Skipped, {why}: {count:,}." for why, count in self._skipped.items() if count]
        return [_printable(line[:1000]) for line in lines]


def _printable(text: str) -> str:
    """A model's error may quote a caller, whose text must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
