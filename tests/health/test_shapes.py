import json

import pytest

from gateway.health.shapes import guessed_shapes
from gateway.tensors.model import Model, TensorSpec


@pytest.mark.parametrize(
    ("backend", "datatype", "dims", "batched", "guesses"),
    [
        ("onnxruntime", "FP32", (-1, 3, -1, -1), False, [[1, 3, 64, 64], [1, 3, 224, 224]]),
        ("onnxruntime", "FP32", (-1, -1, -1, -1), False, [[1, 3, 64, 64], [1, 3, 224, 224]]),
        ("onnxruntime", "UINT8", (-1, -1, 3), False, [[64, 64, 3], [224, 224, 3]]),
        ("python", "FP16", (3, -1, -1), True, [[3, 64, 64], [3, 224, 224]]),
        ("onnxruntime", "FP32", (-1,), True, [[64], [128], [512]]),
        ("onnxruntime", "FP32", (-1, 768), True, [[64, 768], [128, 768], [512, 768]]),
        ("onnxruntime", "FP32", (-1, 4), False, []),
        ("onnxruntime", "INT64", (-1, -1), False, []),
        ("python", "FP32", (-1,), True, []),
    ],
)
def test_free_axes_get_the_lengths_of_pictures_and_signals(
    backend, datatype, dims, batched, guesses
):
    model = Model("m", "1", {"X": TensorSpec("X", datatype, dims, batched)}, {}, backend=backend)
    assert [json.loads(each)["X"] for each in guessed_shapes(model)] == guesses
