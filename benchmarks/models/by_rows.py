"""Returns the first value of each row of X. A batch takes 5 ms, and 2 ms more for each row."""

import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(0.005 + 0.002 * sum(map(len, inputs)))
        return [triton.InferenceResponse([triton.Tensor("Y", x[:, :1].copy())]) for x in inputs]
