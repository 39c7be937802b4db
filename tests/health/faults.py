"""Models, callers and observations that the end-to-end tests of health share."""

import base64
import contextlib
import io
import threading
from collections import Counter

from PIL import Image

from tests.support.repository import ModelSource, both, tensor, write_repository
from tests.support.servers import Gateway, wait_for

X = {"X": [1.0]}
QUICK = {"probe_interval_ms": 200, "hung_after_ms": 2500, "restart_after_ms": 1000}

RELUCTANT = ModelSource("reluctant", both("X", "FP32", [-1]))
ENGINE = ModelSource(
    "engine", tensor("output", "N", "INT32", [1]) + "model_transaction_policy { decoupled: true }"
)
_IMAGE = "max_batch_size: 8\n" + tensor("input", "IMAGE", "BYTES", [1])
_IMAGE += tensor("output", "WIDTH", "FP32", [1])
PHOTO_MODELS = {
    "decode": ModelSource(
        "jpeg",
        _IMAGE
        + """dynamic_batching {
          default_queue_policy { timeout_action: REJECT default_timeout_microseconds: 1000000 }
        }""",
    ),
    "photo": ModelSource(
        None,
        _IMAGE
        + """ensemble_scheduling { step {
          model_name: "decode" model_version: -1
          input_map { key: "IMAGE" value: "IMAGE" } output_map { key: "WIDTH" value: "WIDTH" }
        } }""",
    ),
}


def jpeg(width=12):
    file = io.BytesIO()
    Image.new("RGB", (width, 8)).save(file, "JPEG")
    return file.getvalue()


PHOTO = {"IMAGE": {"b64": base64.b64encode(jpeg()).decode()}}


def supervised(folder, models, /, *for_triton, **settings):
    repository = write_repository(folder, models)
    arguments = ("serve", "--model-repository", repository, "--", *for_triton)
    gateway = Gateway(folder, arguments=arguments, **settings)
    gateway.repository = repository
    return gateway


def is_in(gateway, model, state, **labels):
    """On how many replicas."""
    return gateway.metric("model_health", model=model, state=state, **labels)


def wait_for_state(gateway, model, state, replicas=1):
    wait_for(lambda: is_in(gateway, model, state) == replicas, every=0.1)


def logged_states(gateway, model):
    lines = gateway.log_lines()
    return [line["state"] for line in lines if line.get("model") == model and "state" in line]


def messages(gateway, phrase):
    return [line["message"] for line in gateway.log_lines() if phrase in line["message"]]


@contextlib.contextmanager
def callers(count, call, pause=0.01):
    """Threads that repeat `call`. Yields the list of its results, which grows as they do."""
    results, stop = [], threading.Event()

    def repeat():
        while not stop.is_set():
            results.append(call())
            stop.wait(pause)

    threads = [threading.Thread(target=repeat) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield results
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def wait_for_more(results, count):
    goal = len(results) + count
    wait_for(lambda: len(results) >= goal)


def failures(responses):
    return Counter(r.json()["error"] for r in responses if r.status_code != 200)
