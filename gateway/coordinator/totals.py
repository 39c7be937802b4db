"""Adds up the counts, traffic, events and failing loops that the gateway's processes report."""

import itertools
import operator
import os
from functools import partial
from time import monotonic

from gateway.runtime.board import Table
from gateway.runtime.hub import Hub, Member
from gateway.runtime.supervised import Failure
from gateway.telemetry.events import EVENTS, MAX_EVENTS
from gateway.telemetry.metrics import Labels, Metrics
from gateway.telemetry.recent import RecentTraffic, Traffic
from gateway.telemetry.reports import ADDED, FAILING_LOOPS, REPORT, TRAFFIC, Report, take_report

# On the board, because Prometheus would take a counter that falls for one that has begun again.
COUNTS = Table[tuple[str, Labels], tuple[float, ...]]("counts")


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
        for pid in list(self._board[ADDED]):
            try:
                os.kill(pid, 0)  # psutil would open a file, and those may have run out
            except OSError:
                self._board.put(ADDED, pid, None, urgent=False)

    async def _traffic(self, tenant: str | None) -> Traffic:
        self.add_own()
        return self.recent.read(tenant)

    def _take(self, member: Member, report: Report) -> None:
        """The number goes out in one change with the counts, so no copy has only one of them."""
        board = self._board
        if report.number > board[ADDED].get(member.pid, 0):
            self._add(member, report)
            if report.adds:
                board.put(ADDED, member.pid, report.number, bool(report.traffic or report.events))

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
