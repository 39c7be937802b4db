"""Writes the text of /metrics. That happens here, so that no request waits for it."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from time import monotonic

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from gateway.coordinator.health_lines import health_lines
from gateway.coordinator.totals import COUNTS, Totals
from gateway.health.published import HEALTH, REPLICA_HEALTH, VERDICT
from gateway.rollouts.metrics import rollout_metrics
from gateway.runtime.board import Board
from gateway.runtime.hub import Hub, Member
from gateway.runtime.messages import PeerLost
from gateway.runtime.setup import RELOADS
from gateway.store.documents import STORE_PROBLEM
from gateway.telemetry.metrics import Counter, Counts, Gauge, Histogram, Labels, Metrics
from gateway.telemetry.reports import FAILING_LOOPS, GAUGES

_WAITS_FOR_WORKERS = 0.25  # a busy worker's last gauges will do
_VERSION = version("triton-gateway")


class Scraper:
    def __init__(self, hub: Hub, totals: Totals, metrics: Metrics) -> None:
        self._hub, self._totals, self._metrics = hub, totals, metrics
        self._gauges: dict[Member, Counts] = {}
        self._asking: dict[Member, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()
        self._text, self._begun_at = b"", 0.0

    async def scrape(self) -> bytes:
        """Scrapes that come together share one text."""
        asked = monotonic()
        async with self._turn:
            if self._begun_at < asked:
                began, hub = monotonic(), self._hub
                await asyncio.gather(*map(self._read_gauges, hub.workers()))
                workers = [each for each in hub.members if each.serves]
                self._gauges = {each: self._gauges.get(each, {}) for each in workers}
                self._totals.add_own()
                hub.publish()  # no count may be shown that a new coordinator would not know
                collector = Collector(self._metrics, hub.board.copy(), list(self._gauges.values()))
                self._text, self._begun_at = await asyncio.to_thread(collector.text), began
            return self._text

    async def _read_gauges(self, worker: Member) -> None:
        """A late answer serves the next scrape, or an overload would hide itself from them all."""
        if worker not in self._asking:
            self._asking[worker] = asyncio.create_task(self._ask(worker))
        await asyncio.wait([self._asking[worker]], timeout=_WAITS_FOR_WORKERS)

    async def _ask(self, worker: Member) -> None:
        try:
            with contextlib.suppress(PeerLost):
                self._gauges[worker] = await worker.peer.ask(GAUGES)
        finally:
            del self._asking[worker]


@dataclass(frozen=True, slots=True)
class Collector:
    metrics: Metrics  # for their names and labels
    board: Board
    gauges: list[Counts]  # of each worker

    def text(self) -> bytes:
        return generate_latest(self) + health_lines(self.board[HEALTH])

    def collect(self) -> Iterator[Metric]:
        yield from self._reported()
        yield from self._of_the_board()
        yield from rollout_metrics(self.board)

    def _reported(self) -> Iterator[Metric]:
        series = defaultdict[str, dict[Labels, tuple[float, ...]]](dict)
        for (name, labels), amounts in self.board[COUNTS].items():
            series[name][labels] = amounts
        for (name, labels), (value,) in (each for own in self.gauges for each in own.items()):
            total = series[name].get(labels, (0,))[0] + value
            series[name][labels] = (
                min(total, 1) if name == self.metrics.rate_store_down.name else total,
            )
        for kind, family in ((Counter, CounterMetricFamily), (Gauge, GaugeMetricFamily)):
            for metric in (each for each in self.metrics.all(kind) if each.name in series):
                found = family(metric.name, metric.text, labels=metric.labels)
                for labels, (value,) in series[metric.name].items():
                    found.add_metric(labels, value)
                yield found
        for histogram in self.metrics.all(Histogram):
            if histogram.name in series:
                yield _histogram(histogram, series[histogram.name])

    def _of_the_board(self) -> Iterator[Metric]:
        board, reloads = self.board, self.board.get(RELOADS)
        yield GaugeMetricFamily("gateway_workers", "Live worker processes.", len(self.gauges))
        yield _gauge("build_info", "The gateway's version.", "version", {_VERSION: 1})
        ready = not board.get(VERDICT).not_ready
        yield GaugeMetricFamily("gateway_ready", "1 if the readiness probe passes.", ready)
        up = {address: each.up for address, each in board[REPLICA_HEALTH].items()}
        yield _gauge("replica_up", "1 if Triton answers.", "replica", up)
        if failing := dict.fromkeys(board.get(FAILING_LOOPS), 1):
            yield _gauge(
                "loop_failing", "1 while a background loop keeps failing.", "loop", failing
            )
        text = "Changes of the config file, and SIGHUPs."
        counts = CounterMetricFamily("gateway_config_reloads", text, labels=["result"])
        counts.add_metric(["ok"], reloads.ok)
        counts.add_metric(["error"], reloads.error)
        yield counts
        text = "1 while the config file is one that a reload has refused."
        yield GaugeMetricFamily("gateway_config_refused", text, bool(reloads.problem))
        text = "1 while the store cannot be used."
        yield GaugeMetricFamily("gateway_store_down", text, bool(board.get(STORE_PROBLEM)))


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"gateway_{name}", text, labels=[label])
    for each, value in values.items():
        family.add_metric([each], value)
    return family


def _histogram(metric: Histogram, series: Mapping[Labels, tuple[float, ...]]) -> Metric:
    family = HistogramMetricFamily(metric.name, metric.text, labels=metric.labels)
    bounds = [*map(floatToGoString, metric.bounds), "+Inf"]
    for labels, (*counts, total) in series.items():
        family.add_metric(
            labels, list(zip(bounds, itertools.accumulate(counts), strict=True)), total
        )
    return family
