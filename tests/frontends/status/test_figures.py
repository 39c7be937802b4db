"""The table of recent traffic, and the figures from it, on a clock that the test moves."""

import random

import numpy as np
import pytest

from gateway.frontends.status.figures import Grouped
from gateway.telemetry import recent
from gateway.telemetry.recent import RecentTraffic, Series, TrafficCounts

A, B = Series("ann", "", "a", "1"), Series("bob", "", "a", "2")


class Worker(TrafficCounts):
    def __init__(self, table):
        super().__init__()
        self.flush, self.read = lambda: table.add(self.take()), table.read


class Workers:
    def __init__(self):
        self.now, table = 1000.5, RecentTraffic(lambda: self.now)
        self.first, self.second = Worker(table), Worker(table)

    def figures(self, tenant=None):
        grouped = Grouped(self.second.read(tenant), lambda series: series.model)
        return grouped.figures(history=True)


@pytest.fixture
def workers():
    return Workers()


def send(worker, series, durations, code="ok"):
    worker.add_requests(series, code, durations)
    worker.flush()


def test_workers_versions_and_tenants_are_summed_and_a_tenant_gets_its_own(workers):
    send(workers.first, A, [0.01] * 3)
    send(workers.second, B, [0.01] * 2, "model_error")
    for code in "overloaded", "rate_limited", "invalid_request", "cancelled":
        send(workers.second, A, [0.01], code)

    def counts(tenant):
        found = workers.figures(tenant)["a"]
        return [found[name] for name in ("requests", "errors", "refusals", "invalid")]

    assert (counts(None), counts("ann"), counts("bob")) == (
        [9, 2, 2, 1],
        [7, 0, 2, 1],
        [2, 2, 0, 0],
    )
    assert workers.figures("eve") == {}


def test_a_steady_rate_is_shown_at_any_moment_and_then_moves_out_of_the_plot(workers):
    for tick in range(4000):  # longer than the history, so every place is used twice
        workers.now += 0.1
        send(workers.first, A, [0.01] * 5)
        if tick > 100 and tick % 97 == 0:
            assert workers.figures()["a"]["requests_per_second"] == pytest.approx(50, rel=0.02)
    assert workers.figures()["a"]["history"]["requests_per_second"] == pytest.approx(50, rel=0.02)
    workers.now += 100
    found = workers.figures()["a"]
    plot = found["history"]["requests_per_second"]
    assert (found["requests_per_second"], plot[0], plot[-10:].sum()) == (0, 50, 0)
    assert np.isnan(found["p99_ms"])
    workers.now += 200
    assert workers.figures() == {}


@pytest.mark.parametrize("median", [0.0008, 0.02, 3])
def test_percentiles_are_within_nine_percent_and_leave_out_quick_refusals(workers, median):
    durations = np.random.default_rng(1).lognormal(np.log(median), 0.8, 5000)
    send(workers.first, A, durations[:1000].tolist())
    send(workers.second, B, durations[1000:].tolist())
    send(workers.first, A, [0.0001] * 20_000, "overloaded")
    found = workers.figures()["a"]
    wanted = np.percentile(durations, [50, 99]) * 1000
    assert [found["p50_ms"], found["p99_ms"]] == pytest.approx(wanted, rel=0.09)
    assert found["mean_ms"] == pytest.approx(durations.mean() * 1000, rel=0.01)


def test_a_full_table_says_so_and_its_idle_rows_are_used_again(workers):
    names = [f"m{n}" for n in range(recent.MAX_SERIES + 1)]
    random.Random(1).shuffle(names)
    for name in names:
        workers.first.add_requests(A._replace(model=name), "ok", [0.01])
    workers.first.flush()
    traffic = workers.second.read(None)
    assert (len(traffic.series), traffic.complete) == (recent.MAX_SERIES, False)
    workers.now += 301
    send(workers.second, B, [0.01])
    send(workers.first, A._replace(model=names[0]), [0.01] * 2)
    assert {name: each["requests"] for name, each in workers.figures().items()} == {
        "a": 1,
        names[0]: 2,
    }
    assert workers.first.read(None).complete
