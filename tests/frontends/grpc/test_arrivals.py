"""The grouping of arrivals, on a simulated clock."""

from types import SimpleNamespace

from gateway.frontends.grpc.arrivals import Arrivals


class Loop:
    def __init__(self):
        self.now, self.timer = 100.0, None
        self.arrivals = Arrivals(lambda: self.now, self.call_later)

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
            waits.append(self.arrivals.join())
            self.arrivals.inside -= not overlapping
        return waits


def test_a_lone_caller_and_sparse_callers_never_wait():
    assert not any(Loop().offer(1000, 0.0002, overlapping=False))
    assert not any(Loop().offer(1000, 0.003))


def test_a_backlog_enters_in_groups_of_32():
    waits = Loop().offer(2000, 0.0001)[-640:]
    assert waits.count(None) == 20


def test_when_the_backlog_ends_the_last_group_goes_within_12_ticks_and_the_next_call_at_once():
    loop = Loop()
    group = next(filter(None, reversed(loop.offer(2000, 0.0001))))
    assert not group.is_set()
    loop.advance(0.0121)
    assert group.is_set()
    assert loop.offer(1, 0.1) == [None]


def test_steady_traffic_below_saturation_is_seldom_held():
    waits = Loop().offer(10_000, 0.0015)
    assert waits.count(None) > 9_000
