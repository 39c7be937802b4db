"""Returns as many floats as X says, each of which takes ten bytes of JSON."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        counts = (int(request.inputs()[0].as_numpy().flat[0]) for request in requests)
        outputs = (np.full((1, count), 1234.5625, np.float32) for count in counts)
        return [triton.InferenceResponse([triton.Tensor("Y", y)]) for y in outputs]
