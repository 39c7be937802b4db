"""Turns recent traffic into the rates, counts, percentiles and plots of /status. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gateway.telemetry.recent import BOUNDS, GROWTH, MINUTE, STEP, Count, Series, Traffic
from gateway.tensors.tensor import Array

Figures = dict[str, Any]

_PLOTTED = {
    "requests_per_second": Count.REQUESTS,
    "errors_per_second": Count.ERRORS,
    "refusals_per_second": Count.REFUSALS,
}
_RATES = {**_PLOTTED, "rate_limited_per_second": Count.RATE_LIMITED}
_TOTALS = {
    "requests": Count.REQUESTS,
    "errors": Count.ERRORS,
    "refusals": Count.REFUSALS,
    "invalid": Count.INVALID,
}
_PERCENTILES = {"p50_ms": 0.5, "p99_ms": 0.99}
_MIDDLES_MS = (1000 * np.array(BOUNDS) / GROWTH**0.5).round(2)

IDLE: Figures = dict.fromkeys([*_RATES, *_TOTALS], 0) | dict.fromkeys(["mean_ms", *_PERCENTILES])
NO_TRAFFIC: Figures = {**IDLE, "history": None}


class Grouped:
    """The traffic, summed over the series that have the same key. A key of None is left out."""

    def __init__(self, traffic: Traffic, key: Callable[[Series], Hashable]) -> None:
        self._groups: defaultdict[Any, list[int]] = defaultdict(list)
        for row, series in enumerate(traffic.series):
            self._groups[key(series)].append(row)
        self._groups.pop(None, None)
        self._steps, self._rates, self._latencies = self._sum(
            traffic.steps, traffic.rates, traffic.latencies
        )

    def _sum(self, *arrays: Array) -> list[Array]:
        """Takes as few calls of numpy as it can: one for each group, or one for each depth."""
        groups = list(self._groups.values())
        depth = max(map(len, groups), default=0)
        if len(groups) < depth:
            sums = [np.stack([each.take(rows, 0).sum(0) for rows in groups]) for each in arrays]
        else:
            sums = [each.take([rows[0] for rows in groups], 0) for each in arrays]
            for level in range(1, depth):
                deep = np.array([n for n, rows in enumerate(groups) if len(rows) > level])
                members = np.array([rows[level] for rows in groups if len(rows) > level])
                for total, each in zip(sums, arrays, strict=True):
                    total[deep] += each.take(members, 0)
        return [each.astype(np.float64) for each in sums]

    def total(self, count: Count, steps: int = 0) -> dict[Any, float]:
        """Over the last `steps`, or over all."""
        totals = self._steps[:, -steps:, count].sum(axis=1)
        return dict(zip(self._groups, totals.tolist(), strict=True))

    def figures(self, history: bool = False) -> dict[Any, Figures]:
        """NaN, which orjson writes as null, stands for a latency with no requests."""
        totals = self._steps.sum(axis=1).astype(np.int64)
        columns = {name: self._rates[:, count].round(2) for name, count in _RATES.items()}
        columns |= {name: totals[:, count] for name, count in _TOTALS.items()}
        columns["mean_ms"] = _mean_ms(self._steps[:, -MINUTE:].sum(axis=1))
        below = self._latencies.cumsum(axis=1)
        for name, share in _PERCENTILES.items():
            buckets = (below >= share * below[:, -1:]).argmax(axis=1)
            columns[name] = np.where(below[:, -1], _MIDDLES_MS[buckets], np.nan)
        found = _by_row({name: column.tolist() for name, column in columns.items()})
        if history:
            for figures, plots in zip(found, _by_row(self._history()), strict=True):
                figures["history"] = plots
        return dict(zip(self._groups, found, strict=True))

    def _history(self) -> dict[str, Any]:
        rates = self._steps / STEP
        # The last step has only begun, so take the current rates. But plot no error twice.
        shown = (rates[:, -1] > 0) | (np.arange(len(Count)) == Count.REQUESTS)
        rates[:, -1] = self._rates * shown
        plots = {name: rates[:, :, count].round(2) for name, count in _PLOTTED.items()}
        return plots | {"mean_ms": _mean_ms(rates)}


def with_trouble(traffic: Traffic, key: Callable[[Series], Hashable]) -> dict[Any, Array]:
    """The counts by step, summed by key, where there has been an error or a refusal."""
    bad = traffic.steps[..., [Count.ERRORS, Count.REFUSALS]].any(axis=(1, 2))
    groups: dict[Any, list[int]] = {key(traffic.series[row]): [] for row in np.flatnonzero(bad)}
    groups.pop(None, None)
    for row, series in enumerate(traffic.series if groups else ()):
        if (found := key(series)) in groups:
            groups[found].append(row)
    return {each: traffic.steps[rows].sum(0, np.float64) for each, rows in groups.items()}


def _by_row(columns: dict[str, Any]) -> list[Figures]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _mean_ms(counts: Array) -> Array:
    timed = counts[..., Count.TIMED]
    means: Array = 1000 * counts[..., Count.LATENCY] / np.where(timed, timed, np.nan)
    return means.round(2)
