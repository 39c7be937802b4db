"""Two gateways and a real Redis: `make check-redis`."""

import signal
import time

import pytest

from tests.support.servers import Gateway, wait_for
from tests.support.stores import Redis
from tests.tenants.teams import as_tenant, with_keys

RATE = 20


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def gateways(triton, redis, tmp_path_factory):
    def gateway(workers, setting):
        folder = tmp_path_factory.mktemp("gateway")
        tenants = with_keys(folder, team={"requests_per_second": RATE})
        return Gateway(folder, triton, tenants=tenants, workers=workers, **{setting: redis.setting})

    with gateway(1, "rate_limit_store") as first, gateway(2, "store") as second:
        second.wait_until(lambda: second.metric("workers") == 2)
        yield first, second


def rate_served(gateways):
    """Over the rate, once the burst is used up."""
    headers, began, served = as_tenant("team", Connection="close"), time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < 8:
        for gateway in gateways:
            reply = gateway.infer("puppet", {"X": [1]}, headers)
            assert reply.status_code == 200 or reply.json()["code"] == "rate_limited"
            served += reply.status_code == 200 and elapsed > 2
    return served / 6 / RATE


def wait_until_store_is(gateways, down):
    wait_for(lambda: all(each.metric("rate_limit_store_down") == down for each in gateways))


def test_the_rate_holds_over_both_gateways(gateways):
    assert rate_served(gateways) == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL])
def test_each_limits_by_itself_while_the_store_is_away(gateways, redis, how):
    redis.process.send_signal(how)
    try:
        wait_until_store_is(gateways, down=1)
        assert rate_served(gateways) == pytest.approx(2, rel=0.2)
    finally:
        if how == signal.SIGSTOP:
            redis.process.send_signal(signal.SIGCONT)
        else:
            redis.stop(how)
            redis.start()
    wait_until_store_is(gateways, down=0)
    assert rate_served(gateways) == pytest.approx(1, rel=0.2)
    for gateway in gateways:
        assert "limits by itself" in gateway.log() and "hunter2" not in gateway.log()
