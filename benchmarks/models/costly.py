"""Returns the first value of X, after sleeping for as many seconds as its last value says."""

import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(max(float(x[0, -1]) for x in inputs) if inputs[0].shape[1] > 1 else 0)
        return [triton.InferenceResponse([triton.Tensor("Y", x[:, :1].copy())]) for x in inputs]
