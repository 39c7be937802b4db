"""Shared memory where it is small, apart or forbidden, and across a restart of Triton."""

import asyncio
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.health.lifelike import late_statistics
from tests.support import repository as models
from tests.support.client import fp32_request
from tests.support.servers import Gateway, Triton, is_running, wait_for
from tests.support.signs import noise, split, split_many

pytestmark = pytest.mark.slow

MODELS = {"signs": models.SIGNS}


def own_dev_shm(options):
    """A command prefix."""
    mount = f'mount -t tmpfs -o {options} tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs under `unshare --mount` is not allowed here")
    return prefix


def last_change(gateway):
    """When a file was last made or removed in the /dev/shm that this gateway has to itself."""
    return Path(f"/proc/{gateway.process.pid}/root/dev/shm").stat().st_mtime_ns


def assert_falls_back(gateway, reason, fix):
    for seed in range(3):
        split(gateway, noise(seed))
    assert gateway.metric("shm_fallbacks_total", reason=reason) == 3
    assert gateway.metric("shm_reserved_bytes") == 0
    (line,) = [line for line in gateway.log_lines() if "shared memory" in line["message"]]
    assert fix in line["message"]


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS) as server:
        yield server


@pytest.mark.parametrize(
    ("options", "reason", "fix"),
    [
        ("size=64m", "not_shared", "one /dev/shm"),
        ("size=1m", "no_room", "--shm-size"),
        ("ro", "no_permission", "one user"),
    ],
)
def test_auto_falls_back_with_one_line_and_a_metric(triton, tmp_path, options, reason, fix):
    with Gateway(tmp_path, triton, prefix=own_dev_shm(options)) as gateway:
        assert_falls_back(gateway, reason, fix)


def test_a_triton_that_offers_no_shared_memory(tmp_path):
    closed = "--grpc-restricted-protocol=shared-memory:key=value"
    with (
        Triton(tmp_path / "triton", MODELS, closed) as triton,
        Gateway(tmp_path, triton) as gateway,
    ):
        assert_falls_back(gateway, "disabled", "--allow-client-shm=true")


def test_silence_makes_no_region_for_each_request(triton, tmp_path):
    with (
        Gateway(tmp_path, triton, prefix=own_dev_shm("size=256m")) as gateway,
        late_statistics(triton),
    ):
        for seed in range(2):  # the second has room for outputs, so it may need a larger region
            split(gateway, noise(seed))
        before = last_change(gateway)
        for _ in range(10):
            split(gateway, noise(1))
        assert last_change(gateway) == before
        assert gateway.metric("shm_fallbacks_total") == 0


def test_requests_are_served_during_silence_and_it_is_used_again_afterwards(triton, tmp_path):
    def served_through_shared_memory():
        split(gateway, noise(0))
        return gateway.metric("shm_requests_total")

    with Gateway(tmp_path, triton) as gateway:
        with late_statistics(triton):
            asyncio.run(split_many(gateway.url, clients=12, requests=12))
        wait_for(served_through_shared_memory, every=0.5)
        assert gateway.metric("shm_fallbacks_total") == 0


def test_required_is_ready_only_if_it_works_and_off_never_tries(triton, tmp_path):
    with Gateway(tmp_path / "works", triton, shm={"mode": "required"}) as gateway:
        assert '"transport":"shm"' in gateway.http.get("/health/deep").text
    with Gateway(tmp_path / "off", triton, shm={"mode": "off"}) as gateway:
        split(gateway, noise(0))
        assert triton.regions() == [] and gateway.metric("shm_fallbacks_total") == 0
    apart = Gateway(tmp_path, triton, prefix=own_dev_shm("size=64m"), shm={"mode": "required"})
    apart.start(ready=False)
    try:
        wait_for(lambda: "one /dev/shm" in apart.http.get("/health/ready").text)
        assert apart.status("ready") == 503
    finally:
        apart.__exit__()


def test_four_workers_and_triton_live_in_64_mb(tmp_path):
    with Triton(tmp_path / "triton", MODELS, prefix=own_dev_shm("size=64m")) as triton:
        inside = ["nsenter", "--mount", "--wd", "--target", triton.process.pid]
        with Gateway(tmp_path, triton, prefix=inside, workers=4) as gateway:
            wait_for(lambda: gateway.metric("workers") == 4)
            processes = gateway.family() + triton.family()
            asyncio.run(split_many(gateway.url, clients=24, requests=120, count=750_000))
            assert all(map(is_running, processes))
            assert gateway.metric("shm_requests_total") > 0
            assert gateway.metric("shm_reserved_bytes") <= 16 * 2**20


def test_after_a_restart_under_load_it_is_in_use_again_and_nobody_saw_it_fail(tmp_path):
    codes, done = Counter(), threading.Event()

    def client(seed):
        while not done.is_set():
            x = noise(seed)
            reply = gateway.http.post("/v2/models/signs/infer", **fp32_request(x))
            if reply.status_code == 200:
                split(gateway, x, reply)
            else:
                done.wait(0.1)
            codes[reply.json()["code"] if reply.is_error else "ok"] += 1

    with (
        Triton(tmp_path / "triton", MODELS) as triton,
        Gateway(tmp_path, triton) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        clients = [pool.submit(client, seed) for seed in range(3)]
        try:
            wait_for(lambda: codes["ok"] > 10)
            triton.stop()
            triton.start()
            shared = gateway.metric("shm_requests_total")
            wait_for(lambda: gateway.metric("shm_requests_total") > shared + 10)
        finally:
            done.set()
        for finished in clients:
            finished.result()
        assert codes.keys() <= {"ok", "replica_lost", "unavailable"}
        assert codes["replica_lost"] <= len(clients)
        assert gateway.metric("shm_fallbacks_total") == 0
