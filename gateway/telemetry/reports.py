"""Sends a process's counts and events to the coordinator, which answers scrapes from them."""

from time import monotonic, monotonic_ns
from typing import NamedTuple

from gateway.runtime.board import Table, Value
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
    number: int  # from the clock, so that it rises even if a pid is used again

    @property
    def adds(self) -> bool:
        return bool(self.counts or self.traffic or self.events)


REPORT = Method[[Report], None]("report")
GAUGES = Method[[], Counts]("gauges")  # a worker sends a report before it answers
SCRAPE = Method[[], bytes]("scrape")
TRAFFIC = Method[[str | None], Traffic]("traffic")  # of one tenant, or of all
FAILING_LOOPS = Value[dict[str, Failure]]("failing loops", {})
ADDED = Table[int, int]("added reports")  # by pid, the number of the last one in the totals


def take_report(metrics: Metrics) -> Report:
    counts = metrics.take_counts()
    return Report(counts, metrics.recent.take(), events.take(), failing_loops(), monotonic_ns())


class Reporter:
    """Keeps each report until the board has it, so that a new coordinator counts it just once."""

    def __init__(self, link: Link, metrics: Metrics) -> None:
        self._link, self._metrics = link, metrics
        self._due = 0.0
        self._kept: list[Report] = []
        self._added = self._connections = 0

    def report(self) -> None:
        """Call it often."""
        is_new = self._connections != self._link.connections
        if is_new or self._metrics.ended or events or monotonic() >= self._due:
            self.report_now()

    def report_now(self) -> None:
        link = self._link
        if not link.connected:
            return
        if self._connections != link.connections:
            self._connections, self._added = link.connections, 0
            for report in self._kept:
                link.tell(REPORT, report)
        if (added := link.board[ADDED].get(link.own_pid, 0)) > self._added:
            # One change behind, as the copy that a new coordinator begins from may be.
            self._kept = [each for each in self._kept if each.number > self._added]
            self._added = added
        self._due = monotonic() + _IDLE_EVERY
        link.tell(REPORT, report := take_report(self._metrics))
        if report.adds:
            self._kept.append(report)
