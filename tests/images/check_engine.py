"""docker-compose.yml, unchanged, on Docker or Podman: `make check-compose`."""

import contextlib
import json
import os
import re
import subprocess

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient

from tests.deploy.stack import HTTP, run
from tests.support.servers import Server, wait_for

pytestmark = pytest.mark.timeout(1800)

ENGINE = os.environ.get("ENGINE", "docker")
URL = "http://127.0.0.1:8080"
LARGE = {"model": "audio_segments", "inputs": {"AUDIO": [0.5] * 100_000, "SAMPLE_RATE": 16_000}}
# The images have no pkill.
SIGNAL = """
import psutil, signal, sys
found = [p for p in psutil.process_iter() if p.name() == sys.argv[2]]
assert found
for process in found:
    process.send_signal(getattr(signal, sys.argv[1]))
"""


@contextlib.contextmanager
def compose_command(folder):
    if ENGINE == "docker":
        yield ["docker", "compose"]
        return
    socket = folder / "podman.sock"
    service = Server(folder, ["podman", "system", "service", "--time=0", f"unix://{socket}"])
    service.launch().wait_until(socket.exists)
    try:
        yield ["env", f"DOCKER_HOST=unix://{socket}", "podman", "compose"]
    finally:
        service.stop()


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    assert "COMPOSE_PROJECT_NAME" in os.environ, "run `make check-compose`"
    with compose_command(tmp_path_factory.mktemp("engine")) as command:
        build = "--no-build" if os.environ.get("COMPOSE_IMAGES_ARE_BUILT") else "--build"
        try:
            run(*command, "up", "--detach", build)
            wait_for(lambda: HTTP.get(f"{URL}/health/ready").is_success, timeout=180, every=1)
            yield lambda *words: run(*command, *words)
        finally:
            subprocess.run([*command, "logs", "--tail=40"])
            run(*command, "down", "--volumes")


def inspect(compose, service):
    container = compose("ps", "--all", "--quiet", service).strip()
    return json.loads(run(ENGINE, "inspect", container))[0]


def query(text):
    reply = HTTP.get("http://127.0.0.1:9090/api/v1/query", params={"query": text})
    found = reply.json()["data"]["result"] if reply.is_success else []
    return [float(each["value"][1]) for each in found]


def uses_shared_memory(compose):
    """Whether a large request is answered, and that way."""

    def count():
        script = (
            "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8082/metrics').read())"
        )
        text = compose("exec", "-T", "gateway", "python3", "-c", script)
        return sum(map(float, re.findall(r"gateway_shm_requests_total{.*?} ([\d.]+)", text)))

    before = count()
    return HTTP.post(f"{URL}/infer", json=LARGE).is_success and count() > before


def test_it_answers_over_http_and_grpc(compose):
    request = {"model": "embed", "inputs": {"TEXT": ["a cat", "a kitten", "tax law"]}}
    cat, kitten, law = np.array(
        HTTP.post(f"{URL}/infer", json=request).json()["outputs"]["EMBEDDING"]
    )
    assert cat @ kitten > 0.6 > cat @ law
    with InferenceServerClient("127.0.0.1:8081") as client:
        assert client.is_model_ready("embed")


def test_a_large_tensor_goes_through_shared_memory_of_the_stated_size(compose):
    wait_for(lambda: uses_shared_memory(compose), every=1)
    for service in "triton", "gateway":
        size = compose("exec", "-T", service, "df", "--block-size=1", "--output=size", "/dev/shm")
        assert int(size.split()[-1]) == 2 * 2**30


def test_prometheus_scrapes_both(compose):
    wait_for(lambda: query("sum(up)") == [2] and query("gateway_ready") == [1], every=1)


@pytest.mark.parametrize("service", ["triton", "gateway", "prometheus"])
def test_the_health_check_passes(compose, service):
    if ENGINE == "podman":  # which runs none by itself without systemd
        run(ENGINE, "healthcheck", "run", inspect(compose, service)["Id"])
    wait_for(lambda: inspect(compose, service)["State"]["Health"]["Status"] == "healthy", every=1)


@pytest.mark.parametrize(
    ("how", "process"),
    [("SIGKILL", "tritonserver"), ("SIGSTOP", "triton_python_backend_stub")],
    ids=["killed", "hung"],
)
def test_triton_is_healed(compose, how, process):
    triton, gateway = (inspect(compose, s)["State"]["StartedAt"] for s in ("triton", "gateway"))
    # The container may end before this command does.
    with contextlib.suppress(AssertionError):
        compose("exec", "-T", "triton", "python3", "-c", SIGNAL, how, process)
    wait_for(lambda: inspect(compose, "triton")["State"]["StartedAt"] != triton, 180, every=1)
    wait_for(lambda: uses_shared_memory(compose), 180, every=1)
    wait_for(lambda: HTTP.get(f"{URL}/health/deep").is_success, every=1)
    assert ("answers 503; killing Triton" in compose("logs", "triton")) == (how == "SIGSTOP")
    assert inspect(compose, "gateway")["State"]["StartedAt"] == gateway


def test_both_stop_cleanly(compose):
    compose("stop")
    assert [inspect(compose, s)["State"]["ExitCode"] for s in ("gateway", "triton")] == [0, 0]
