"""Gives the width of each IMAGE, and raises on bytes that are no image.

While `fragile` is in its control folder, a batch of more than two deadlocks it for good. While
`no_squares` is there, it also raises on a square image, as every generated one is.
"""

import io
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
from PIL import Image


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        if len(requests) > 2 and (self.control / "fragile").exists():
            (self.control / "deadlocked").touch()
            threading.Event().wait()
        time.sleep(0.02)
        return list(map(self.measure, requests))

    def measure(self, request):
        data = triton.get_input_tensor_by_name(request, "IMAGE").as_numpy().item()
        image = Image.open(io.BytesIO(data))
        if image.width == image.height and (self.control / "no_squares").exists():
            raise ValueError("the image is square")
        width = np.array([[image.width]], np.float32)
        return triton.InferenceResponse([triton.Tensor("WIDTH", width)])
