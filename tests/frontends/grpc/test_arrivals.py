"""The grouping of arrivals, on a simulated clock."""

from types import SimpleNamespace

from gateway.frontends.grpc.arrivals import Arrivals

COST = 0.0004  # seconds of CPU for each call


class Loop:
    def __init__(self):
        self.now, self.cpu, self.timer = 100.0, 0.0, None
        self.arrivals = Arrivals(lambda: self.now, lambda: self.cpu, self.call_later)

    def call_later(self, delay, callback):
        self.timer = self.now + delay, callback
        return SimpleNamespace(cancel=lambda: setattr(self, "timer", None))

    def advance(self, seconds):
        end = self.now + seconds
        while self.timer and self.timer[0] <= end:
            (self.now, callback), self.timer = self.timer, None
            callback()
        self.now = end

    def offer(self, count, gap, overlapping=True):
        """What each call had to wait for."""
        waits = []
        for _ in range(count):
            self.advance(gap)
            self.arrivals.inside += 1
            waits.append(self.arrivals.join())
            self.cpu += COST
            self.arrivals.inside -= not overlapping
        return waits


def test_a_lone_caller_and_sparse_callers_never_wait():
    assert not any(Loop().offer(1000, COST, overlapping=False))
    assert not any(Loop().offer(1000, 0.003))


def test_a_backlog_enters_in_groups_of_32():
    waits = Loop().offer(2000, COST)[-640:]
    assert waits.count(None) == 20


def test_when_the_backlog_ends_the_last_group_goes_within_25_ms_and_the_next_call_at_once():
    loop = Loop()
    group = next(filter(None, reversed(loop.offer(2000, COST))))
    assert not group.is_set()
    loop.advance(0.025)
    assert group.is_set()
    assert loop.offer(1, 0.1) == [None]


def test_steady_traffic_below_saturation_is_seldom_held():
    waits = Loop().offer(10_000, 3 * COST)
    assert waits.count(None) > 9_000
