"""Returns the first value of each row of X. A batch sleeps `pace` seconds for each value in it."""

import time
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.pace = Path(args["model_repository"], "pace")

    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(float(self.pace.read_text()) * sum(x.size for x in inputs))
        return [triton.InferenceResponse([triton.Tensor("Y", x[:, :1].copy())]) for x in inputs]
