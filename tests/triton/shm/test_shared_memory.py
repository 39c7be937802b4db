import asyncio
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support import repository as models
from tests.support.client import arrays, assert_error, fp32_request
from tests.support.servers import Gateway, Triton, is_running, wait_for
from tests.support.signs import MEGABYTE, noise, split, split_many

pytestmark = pytest.mark.slow

MODELS = {"signs": models.SIGNS, "puppet": models.puppet()}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS) as server:
        yield server


def exists(region):
    return Path("/dev/shm", region).exists()


def test_only_large_tensors_use_it_and_sigterm_leaves_nothing(triton, tmp_path):
    with Gateway(tmp_path, triton) as gateway:
        split(gateway, noise(0, 100))
        assert triton.regions() == []
        for seed in range(5):
            split(gateway, noise(seed))
        (region,) = triton.regions()
        assert Path("/dev/shm", region).stat().st_mode & 0o777 == 0o600
        assert gateway.metric("shm_requests_total") == 5
        assert gateway.stop() == 0
    assert triton.regions() == [] and not exists(region)


def test_an_output_larger_than_expected_is_right_and_runs_twice_only_if_it_may(triton, tmp_path):
    def executions():
        stats = triton.request("GET", "/v2/models/signs/stats").json()["model_stats"][0]
        return sum(stats["inference_stats"][kind]["count"] for kind in ("success", "fail"))

    for retry in (True, False):
        settings = {"signs": {"retry": retry, "probe": "off"}}
        with Gateway(tmp_path / str(retry), triton, models=settings) as gateway:
            before = executions()
            for x in (noise(0), noise(1), np.abs(noise(2)), -np.abs(noise(3)), np.abs(noise(4))):
                split(gateway, x)
            assert gateway.metric("retries_total", reason="output_size") == 2 * retry
            wait_for(lambda wanted=before + 5 + 2 * retry: executions() == wanted)


@pytest.mark.parametrize("server", ["serve", "gunicorn"])
def test_ten_workers_never_mix_up_a_thousand_answers(triton, tmp_path, server):
    gateway = Gateway(tmp_path, triton, workers=10)
    if server == "gunicorn":
        options = f"-w 10 -k uvicorn_worker.UvicornWorker -b 127.0.0.1:{gateway.port} --preload"
        gateway.command = [sys.executable, "-m", "gunicorn", *options.split()]
        # After the default 2 s, gunicorn may close a connection just as a client reuses it.
        gateway.command += ["--keep-alive=300"]
        gateway.command += ["--reuse-port", "--no-control-socket", "gateway.app:create_app()"]
    with gateway:
        wait_for(lambda: gateway.metric("workers") == 10, timeout=120)
        asyncio.run(split_many(gateway.url, clients=40, requests=1000))
        assert gateway.metric("requests_total", code="ok") == 1000
        assert gateway.metric("shm_requests_total") >= 990
        regions = triton.regions()
        assert len(regions) > 1
    wait_for(lambda: triton.regions() == [])
    assert not any(map(exists, regions))


def test_late_writes_reach_nobody(triton, tmp_path):
    def call(seed):
        x, expires = np.full(MEGABYTE, seed, np.float32), seed % 3 == 0
        request = fp32_request(x, parameters={"sleep_ms": 60 * expires})
        request["headers"]["X-Timeout-Ms"] = "50" if expires else "60000"
        reply = gateway.http.post("/v2/models/puppet/infer", **request)
        assert reply.status_code in (429, 504) if expires else (arrays(reply)["Y"] == seed).all()

    with Gateway(tmp_path, triton) as gateway:
        control = triton.control("puppet")
        call(1)
        control.set("hang")
        held = fp32_request(noise(0))
        held["headers"]["X-Timeout-Ms"] = "1000"
        assert_error(gateway.http.post("/v2/models/puppet/infer", **held), 504, "deadline_exceeded")
        assert gateway.metric("shm_used_bytes") > 2 * 10**6  # still Triton's, though nobody waits
        split(gateway, noise(1))
        control.clear("hang")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(call, range(60)))
        wait_for(lambda: gateway.metric("shm_used_bytes") == 0)


def test_the_successor_of_a_killed_worker_or_gateway_removes_its_regions(triton, tmp_path):
    with Gateway(tmp_path / "first", triton) as gateway:
        split(gateway, noise(0))
        (orphan,) = triton.regions()
        gateway.workers()[0].kill()
        wait_for(lambda: orphan not in triton.regions() and not exists(orphan))
        wait_for(lambda: gateway.status("ready") == 200)
        split(gateway, noise(1))
        (orphan,) = triton.regions()
        family = gateway.family()
        for process in family:
            process.send_signal(signal.SIGSTOP)
        for process in family:
            process.kill()
        wait_for(lambda: not any(map(is_running, family)))
    assert triton.regions() == [orphan]
    with Gateway(tmp_path / "second", triton):
        wait_for(lambda: triton.regions() == [] and not exists(orphan))
