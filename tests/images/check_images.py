"""Builds both images, and runs them as docker-compose.yml says: `make check-images`, as root."""

import contextlib
import re
import shutil
import subprocess

import numpy as np
import openai
import pytest
import tritonclient.grpc as grpcclient
import yaml

from tests.deploy.stack import HTTP, ROOT, new_address
from tests.images.buildah import Buildah, Service
from tests.support.servers import wait_for

pytestmark = pytest.mark.timeout(1800)

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
TEXTS = ["a cat", "a kitten"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder, running = tmp_path_factory.mktemp("images"), {}
    hosts = {name: new_address() for name in ("triton", "gateway")}
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, folder / "images", ignore_errors=True)  # several GB
        (buildah := Buildah(folder)).make_base_image()
        for name in hosts:
            service = running[name] = Service(buildah, folder, name, SERVICES[name], hosts)
            undo.callback(service.launch().stop)
            wait_for(lambda service=service: is_healthy(service), timeout=600, every=2)
        yield running


def is_healthy(service):
    assert service.process.poll() is None, service.log()
    return subprocess.run(service.health_check, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def url(stack):
    return f"http://{stack['gateway'].address}:8080"


@pytest.fixture(scope="module")
def vectors(url):
    reply = HTTP.post(f"{url}/infer", json={"model": "embed", "inputs": {"TEXT": TEXTS}})
    return np.array(reply.json()["outputs"]["EMBEDDING"])


def test_http(vectors):
    assert vectors.shape == (2, 384)
    assert vectors[0] @ vectors[1] > 0.6


def test_grpc(stack, vectors):
    texts = grpcclient.InferInput("TEXT", [2, 1], "BYTES")
    texts.set_data_from_numpy(np.array(TEXTS, object)[:, None])
    with grpcclient.InferenceServerClient(f"{stack['gateway'].address}:8081") as client:
        assert client.infer("embed", [texts]).as_numpy("EMBEDDING") == pytest.approx(
            vectors, abs=1e-5
        )


def test_openai(url, vectors):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        found = [
            each.embedding for each in client.embeddings.create(model="embed", input=TEXTS).data
        ]
    assert np.array(found) == pytest.approx(vectors, abs=1e-5)


def test_the_status_page_is_in_the_image(url):
    assert "<html" in HTTP.get(url).text
    assert "embed" in HTTP.get(f"{url}/status").text


def test_a_large_tensor_goes_through_shared_memory(stack, url):
    inputs = {"AUDIO": [0.5] * 100_000, "SAMPLE_RATE": 16_000}
    HTTP.post(f"{url}/infer", json={"model": "audio_segments", "inputs": inputs}).raise_for_status()
    metrics = HTTP.get(f"http://{stack['gateway'].address}:8082/metrics").text
    assert 'gateway_shm_requests_total{model="audio_segments"} 1' in metrics
    assert not re.search(r"^gateway_shm_fallbacks_total.* [1-9]", metrics, re.M)


def test_both_run_without_root_and_stop_cleanly(stack):
    for service in reversed(stack.values()):
        assert service.main_process().uids().real == 10001
        assert service.stop() == 0, service.log()
