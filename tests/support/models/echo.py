"""Returns each input under its own name, and its parameters as PARAMETERS if it has that output."""

import json

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.outputs = {output["name"] for output in json.loads(args["model_config"])["output"]}

    def execute(self, requests):
        return [triton.InferenceResponse(self.tensors(request)) for request in requests]

    def tensors(self, request):
        if "PARAMETERS" not in self.outputs:
            return request.inputs()
        seen = {**json.loads(request.parameters()), "id": request.request_id()}
        return [triton.Tensor("PARAMETERS", np.array([json.dumps(seen)], object))]
