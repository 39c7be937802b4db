"""A count arrives once, whenever the coordinator is replaced."""

import os
from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st

from gateway.coordinator.totals import COUNTS, Totals
from gateway.runtime.board import Board
from gateway.runtime.hub import Member
from gateway.runtime.messages import Handlers
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.reports import Reporter


class Gateway:
    """One worker's link and a coordinator, with each step between them made by hand."""

    def __init__(self):
        self.board, self.connected, self.connections, self.own_pid = Board(), True, 0, os.getpid()
        self.metrics, self.counted = Metrics(), 0
        self.reporter, self.older_copy = Reporter(self, self.metrics), Board()
        self.take_over()

    def tell(self, method, report):
        self.unread.append((method.name, report))

    def count(self):
        self.counted += 1
        self.metrics.requests.add("m", "ok")
        self.reporter.report_now()

    def read(self):
        if self.unread:
            name, report = self.unread.pop(0)
            self.handlers[name](report)

    def publish(self):
        if changes := self.hub.board.take_changes():
            self.older_copy = self.board.copy()
            self.board.apply(changes)

    def take_over_from_an_older_copy(self):
        self.board = self.older_copy
        self.take_over()

    def take_over(self):
        self.hub = SimpleNamespace(
            board=self.board.copy(), handlers=Handlers(), on_join=[], members=[]
        )
        Totals(self.hub, Metrics())
        self.handlers, self.unread, self.older_copy = Handlers(), [], self.board.copy()
        self.hub.on_join[0](Member(pid=self.own_pid), self.handlers)
        self.connections += 1


STEPS = ["count", "read", "publish", "take_over", "take_over_from_an_older_copy"]


@given(st.lists(st.sampled_from(STEPS), max_size=40))
@example(["count", "read", "take_over"])
@example(["count", "read", "publish", "take_over"])
@example(["count", "read", "publish", "count", "take_over_from_an_older_copy"])
@example(
    [
        "count",
        "count",
        "read",
        "read",
        "publish",
        "count",
        "take_over_from_an_older_copy",
        "count",
        "read",
        "publish",
        "read",
        "read",
        "publish",
        "count",
        STEPS[-1],
    ]
)
def test_no_count_is_lost_or_doubled(steps):
    gateway = Gateway()
    for step in steps:
        getattr(gateway, step)()
    gateway.count()
    while gateway.unread:
        gateway.read()
    key = gateway.metrics.requests.name, ("m", "ok")
    assert gateway.hub.board[COUNTS][key] == (gateway.counted,)
