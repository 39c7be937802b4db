"""Returns X as Y: all of it, or as many values as a fixed Y holds."""

import json

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        length = json.loads(args["model_config"])["output"][0]["dims"][0]
        self.count = length if length > 0 else None

    def execute(self, requests):
        inputs = (request.inputs()[0].as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("Y", self.cut(x))]) for x in inputs]

    def cut(self, x):
        return x.ravel()[: self.count] if self.count else x
