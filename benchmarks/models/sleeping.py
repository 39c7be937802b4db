"""Returns the first value of each row of X. A batch takes `fixed`, and `per_row` for each row."""

import json
import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        given = json.loads(args["model_config"])["parameters"]
        self.fixed, self.per_row = (float(given[k]["string_value"]) for k in ("fixed", "per_row"))

    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        time.sleep(self.fixed + self.per_row * sum(map(len, inputs)))
        return [triton.InferenceResponse([triton.Tensor("Y", x[:, :1].copy())]) for x in inputs]
