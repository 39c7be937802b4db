"""Returns the first value of X. Each batch sleeps for the seconds given in the file `pace`.

If a first value is negative, its whole batch then fails.
"""

import time
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.pace = Path(args["model_repository"], "pace")

    def execute(self, requests):
        time.sleep(float(self.pace.read_text()))
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        if any(x[0, 0] < 0 for x in inputs):
            raise ValueError("a value is negative")
        return [triton.InferenceResponse([triton.Tensor("Y", x[:, :1].copy())]) for x in inputs]
