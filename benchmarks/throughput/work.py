"""The requests that are measured, each with the values that its answer must hold."""

import gzip
import http.client
import json
import shutil
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.servers import add_model
from gateway.demo import demo_repository
from tests.support.client import binary_outputs, fp32_request
from tests.support.servers import Triton

IMAGE = 3 * 224 * 224
LARGE = 11_000_000 // 4
CLASSES = 1000
BATCHING = {"batching": "mirror", "looping": "looping"}  # each model's code


@dataclass
class Work:
    path: str
    body: bytes
    expected: np.ndarray
    headers: dict = field(default_factory=lambda: {"Content-Type": "application/json"})
    tolerance: float = 0

    def ask(self, port):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        try:
            connection.request("POST", self.path, self.body, self.headers)
            response = connection.getresponse()
            return response, response.read()
        finally:
            connection.close()

    def check(self, response, content):
        if response.status != 200:
            raise RuntimeError(f"{self.path} answered {response.status}: {content[:300]!r}")
        if response.headers["Content-Encoding"] == "gzip":
            content = gzip.decompress(content)
        if "Inference-Header-Content-Length" in self.headers:
            found = np.frombuffer(binary_outputs(response.headers, content)["Y"][2], np.float32)
        else:
            outputs = json.loads(content)["outputs"]
            values = next(iter(outputs.values())) if self.path == "/infer" else outputs[0]["data"]
            found = np.array(values, np.float32).ravel()
        alike = found.shape == self.expected.shape
        if not (alike and np.allclose(found, self.expected, rtol=0, atol=self.tolerance)):
            raise RuntimeError(f"{self.path} gave a wrong answer: {content[:300]!r}")


def triton_for(folder, model):
    """A Triton that has this model. It is not started yet."""
    triton = Triton(folder / "triton", {})
    if model == "embed":
        with demo_repository() as demo:
            shutil.copytree(f"{demo.repository}/embed", triton.repository / "embed", symlinks=True)
    elif model in BATCHING:
        add_model(
            triton, model, BATCHING[model], [-1], [-1], "max_batch_size: 64 dynamic_batching {}"
        )
    else:
        # Three axes, so that /infer gets lists that are really nested.
        y_dims = [-1, -1, -1] if model == "echo" else [CLASSES]
        add_model(triton, model, "mirror", [-1, -1, -1], y_dims)
    return triton


def _tensor(model, count):
    shape = (count // 224**2, 224, 224) if count % 224**2 == 0 else (1, 1, count)
    x = np.random.default_rng(0).random((1, count) if model in BATCHING else shape, np.float32)
    return x, x.ravel()[: CLASSES if model == "head" else None]


def _compact(body):
    return json.dumps(body, separators=(",", ":")).encode()


def as_json(model, count):
    x, y = _tensor(model, count)
    tensor = {"name": "X", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    return Work(f"/v2/models/{model}/infer", _compact({"inputs": [tensor]}), y)


def as_lists(model, count):
    x, y = _tensor(model, count)
    return Work("/infer", _compact({"model": model, "inputs": {"X": x.tolist()}}), y)


def as_binary(model, count):
    x, y = _tensor(model, count)
    request = fp32_request(x)
    return Work(f"/v2/models/{model}/infer", request["content"], y, request["headers"])


def accepting_gzip(work):
    """With the header that requests, httpx and aiohttp send unasked."""
    return replace(work, headers={**work.headers, "Accept-Encoding": "gzip, deflate"})


def as_sentence(triton):
    """Expects what Triton's own port answers, with a tolerance: batching changes the rounding."""
    text = ["A small cat sleeps on the warm roof of the garden shed."]
    body = _compact(
        {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": text}]}
    )
    path = "/v2/models/embed/infer"
    vector = triton.request("POST", path, content=body).json()["outputs"][0]["data"]
    return Work(path, body, np.array(vector, np.float32), tolerance=1e-4)
