"""Adds up the counts, traffic, events and failing loops that the gateway's processes report."""

import asyncio
import itertools
import operator
from collections.abc import Awaitable
from functools import partial
from time import monotonic

from gateway.runtime.board import Table
from gateway.runtime.hub import Hub, Member
from gateway.runtime.supervised import Failure
from gateway.telemetry.events import EVENTS, MAX_EVENTS
from gateway.telemetry.metrics import Labels, Metrics
from gateway.telemetry.recent import RecentTraffic, Traffic
from gateway.telemetry.reports import FAILING_LOOPS, REPORT, TRAFFIC, Report, take_report

# On the board, because Prometheus would take a counter that falls for one that has begun again.
COUNTS = Table[tuple[str, Labels], tuple[float, ...]]("counts")
_REPORTS_COME_WITHIN = 0.02


class Totals:
    def __init__(self, hub: Hub, metrics: Metrics) -> None:
        self.recent = RecentTraffic(monotonic)
        self._board, self._hub, self._metrics = hub.board, hub, metrics
        self._failing: dict[Member | None, dict[str, Failure]] = {}
        self._numbers = itertools.count(max(hub.board[EVENTS], default=0) + 1)
        hub.handlers.add(TRAFFIC, self._traffic)
        hub.on_join.append(lambda who, handlers: handlers.add(REPORT, partial(self._take, who)))

    def add_own(self) -> None:
        self._add(None, take_report(self._metrics))

    async def _traffic(self, tenant: str | None) -> Traffic:
        self.add_own()
        return self.recent.read(tenant)

    def _take(self, member: Member, report: Report) -> Awaitable[None] | None:
        """Until it is answered, a worker keeps its report for the next coordinator."""
        self._add(member, report)
        # A coroutine is answered after the board has gone out, here once for all workers' reports.
        return asyncio.sleep(_REPORTS_COME_WITHIN) if report.traffic or report.events else None

    def _add(self, member: Member | None, report: Report) -> None:
        board, totals = self._board, self._board[COUNTS]
        for key, amounts in report.counts.items():
            before = totals.get(key) or itertools.repeat(0)
            board.put(COUNTS, key, tuple(map(operator.add, amounts, before)), urgent=False)
        self.recent.add(report.traffic)
        for event in report.events:
            board.put(EVENTS, number := next(self._numbers), event, urgent=False)
            board.put(EVENTS, number - MAX_EVENTS, None, urgent=False)
        self._failing[member] = report.failing
        here = (None, *self._hub.members)
        self._failing = {
            who: loops for who, loops in self._failing.items() if loops and who in here
        }
        failing = {name: each for loops in self._failing.values() for name, each in loops.items()}
        board.set(FAILING_LOOPS, failing)
