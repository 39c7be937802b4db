"""Gateways are replaced one by one behind a real HAProxy, which retries nothing."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx

from tests.deploy.stack import ROOT
from tests.support.repository import puppet
from tests.support.servers import Gateway, Server, Triton, free_port, wait_for

CALLERS = 8


def call_until(done, url, caller):
    """Every reply must be the answer to its own request."""
    with httpx.Client(timeout=60) as client:
        for number in itertools.count():
            x = [caller, number]
            request = {"model": "puppet", "inputs": {"X": x}, "parameters": {"sleep_ms": 10}}
            reply = client.post(f"{url}/infer", json=request)
            assert reply.status_code == 200, reply.text
            assert reply.json()["outputs"]["Y"] == x
            if done.is_set():
                return number + 1


def test_a_roll_under_load_loses_no_request(tmp_path):
    with ExitStack() as running:
        triton = running.enter_context(Triton(tmp_path / "triton", {"puppet": puppet()}))
        front = f"127.0.0.1:{free_port()}"
        config = (ROOT / "deploy/haproxy.cfg").read_text().replace("127.0.0.1:8080", front)
        gateways = []
        for name in ("gateway-a", "gateway-b"):
            gateway = Gateway(tmp_path / name, triton, workers=2, shutdown={"delay_ms": 5000})
            gateways.append(running.enter_context(gateway))
            config = config.replace(f"{name}:8080", f"127.0.0.1:{gateway.port}")
        (tmp_path / "haproxy.cfg").write_text(config)
        haproxy = Server(tmp_path, ["haproxy", "-db", "-f", tmp_path / "haproxy.cfg"]).launch()
        running.callback(haproxy.stop)
        haproxy.wait_until(lambda: httpx.get(f"http://{front}/health/ready").is_success)

        def await_traffic(gateway):
            wait_for(lambda: gateway.metric("requests_total", code="ok") >= 50, every=0.25)

        done = threading.Event()
        with ThreadPoolExecutor(CALLERS) as pool:
            callers = [pool.submit(call_until, done, f"http://{front}", n) for n in range(CALLERS)]
            try:
                for gateway in gateways:
                    await_traffic(gateway)
                    assert gateway.stop() == 0
                    await_traffic(gateway.start())
            finally:
                done.set()
                answered = sum(caller.result() for caller in callers)
        print(f"{answered} requests, none lost")
