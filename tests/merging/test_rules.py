"""Which models are merged, from their configs. Of these backends, only Python's runs here."""

from unittest.mock import MagicMock

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from gateway.config.settings import Settings
from gateway.routing.merge_rules import why_not_merged
from gateway.routing.plans import Plans
from gateway.tensors.merged import CannotShare, share
from gateway.tensors.tensor import Reply, Request, Tensor
from gateway.triton.model_config import describe_all
from tests.support.repository import both
from tests.support.servers import wait_for

BATCHING = "max_batch_size: 8 dynamic_batching {}"
ONNX, PYTHON = f'backend: "onnxruntime" {BATCHING}', f'backend: "python" {BATCHING}'


def ensemble(*steps):
    listed = "".join(f'step {{ model_name: "{name}" model_version: -1 }}' for name in steps)
    return f"max_batch_size: 8 ensemble_scheduling {{ {listed} }}"


def model(text, dims=(4,)):
    texts = {"m": text, "onnx": ONNX, "python": PYTHON, "inner": ensemble("onnx", "python")}
    texts["unbatched"] = 'backend: "onnxruntime" dynamic_batching {}'
    configs = {
        (name, "1"): text_format.Parse(
            f'name: "{name}" {both("X", "FP32", list(dims))} {text}', model_config_pb2.ModelConfig()
        )
        for name, text in texts.items()
    }
    return describe_all(configs)["m"][""]


@pytest.mark.parametrize(
    ("config", "auto", "true"),
    [
        (ONNX, "", ""),
        (f'backend: "tensorrt" {BATCHING}', "", ""),
        (ensemble("onnx", "onnx"), "", ""),
        (f'{ONNX} runtime: "model.py"', "", ""),
        (PYTHON, "Python model", ""),
        (f'backend: "pytorch" runtime: "model.py" {BATCHING}', "Python model", ""),
        (f'backend: "home_made" {BATCHING}', "its backend", ""),
        ('backend: "onnxruntime" max_batch_size: 8', "no dynamic batching", ""),
        (f'{ONNX} input {{ name: "R" allow_ragged_batch: true }}', "ragged", ""),
        (ensemble("onnx", "inner"), '"python", a Python model', ""),
        (ensemble("onnx", "unbatched"), '"unbatched", it has no dynamic batching', ""),
        (ensemble("onnx", "ambiguous"), "cannot be read", ""),
        (f"{ONNX} response_cache {{ enable: true }}", "cache", "cache"),
        (f"{ONNX} model_transaction_policy {{ decoupled: true }}", "decoupled", "decoupled"),
        ('backend: "onnxruntime" max_batch_size: 8 sequence_batching {}', "state", "state"),
        ('backend: "onnxruntime"', "max_batch_size", "max_batch_size"),
        (f'{ONNX} input {{ name: "S" is_shape_tensor: true }}', "shape tensor", "shape tensor"),
    ],
)
def test_what_auto_and_true_merge(config, auto, true):
    for merge, expected in [("auto", auto), (" TRUE ", true), ("off", "merge is false")]:
        why = why_not_merged(model(config), Settings(models={"m": {"merge": merge}}))
        assert expected in why and bool(why) == bool(expected)
    assert why_not_merged(model(config), Settings(models={"m": {"merge": True, "retry": False}}))


def test_a_worker_stops_merging_once_another_has():
    notes = MagicMock(**{"__contains__.return_value": False})
    plans = Plans(notes)
    onnx, settings = model(ONNX), Settings()
    assert not plans.of(onnx, settings).why_not_merged
    notes.__contains__.return_value = True
    wait_for(lambda: plans.of(onnx, settings).why_not_merged)


def request(value=b"1234"):
    return Request([Tensor("X", "FP32", (1, 1), [value])])


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [((3, 1, 4), {}), ((2, 4), {}), ((), {}), ((2, 1, 4), {"tokens": 7})],
    ids=["too many rows", "two boxes and no batch axis", "one value", "parameters"],
)
def test_replies_that_cannot_be_shared_out(shape, parameters):
    reply = Reply("1", [Tensor("X", "FP32", shape, [bytes(32)])], parameters)
    with pytest.raises(CannotShare):
        share(reply, [request(), request()], model(ONNX, dims=(-1, 4)))
