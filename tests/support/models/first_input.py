"""Returns its first input as Y, whatever that input is called."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        values = [request.inputs()[0].as_numpy().astype(np.float32) for request in requests]
        return [triton.InferenceResponse([triton.Tensor("Y", y)]) for y in values]
