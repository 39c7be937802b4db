"""Sends a process's counts and events to the coordinator, which answers scrapes from them."""

import asyncio
import contextlib
from time import monotonic
from typing import NamedTuple

from gateway.errors import Unavailable
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.board import Value
from gateway.runtime.link import Link
from gateway.runtime.messages import Method
from gateway.runtime.supervised import Failure, failing_loops
from gateway.telemetry.events import Event, events
from gateway.telemetry.metrics import Counts, Metrics
from gateway.telemetry.recent import Additions, Traffic

_IDLE_EVERY = 1.9


class Report(NamedTuple):
    counts: Counts
    traffic: Additions
    events: list[Event]
    failing: dict[str, Failure]


REPORT = Method[[Report], None]("report")
GAUGES = Method[[], Counts]("gauges")  # a worker sends a report before it answers
SCRAPE = Method[[], bytes]("scrape")
TRAFFIC = Method[[str | None], Traffic]("traffic")  # of one tenant, or of all
FAILING_LOOPS = Value[dict[str, Failure]]("failing loops", {})


def take_report(metrics: Metrics) -> Report:
    return Report(metrics.take_counts(), metrics.recent.take(), events.take(), failing_loops())


class Reporter:
    def __init__(self, link: Link, metrics: Metrics) -> None:
        self._link, self._metrics = link, metrics
        self._due = 0.0
        self._sending: asyncio.Task[None] | None = None
        self._background = BackgroundTasks()

    async def close(self) -> None:
        await self._background.close()

    def report(self) -> None:
        """Call it often. One report is on its way at a time, and a new coordinator gets it too."""
        has_news = self._metrics.ended or events or monotonic() >= self._due
        if has_news and not self._link.away and (not self._sending or self._sending.done()):
            self._due = monotonic() + _IDLE_EVERY
            self._sending = self._background.start(self._send(take_report(self._metrics)))

    async def _send(self, report: Report) -> None:
        with contextlib.suppress(Unavailable):
            await self._link.ask(REPORT, report)

    def report_now(self) -> None:
        if self._link.connected:
            self._link.tell(REPORT, take_report(self._metrics))
